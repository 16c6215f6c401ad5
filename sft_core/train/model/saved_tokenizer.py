"""Makes the base's tokenizer files give a dataset's ids, template and pixels, with as few changes as that takes."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from sft_core.stages.encode.tokens.pretrained import save_tokenizer
from sft_core.store.manifest import ProcessorInfo
from sft_core.train.model.base_files import PROCESSOR_CONFIGS, TEMPLATES, editing, read_json

_CORE, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ROLES, _ADDED = "special_tokens_map.json", "added_tokens.json"
_HOW_TO_LOAD = ("tokenizer_class", "trust_remote_code", "add_prefix_space", "model_input_names")
_FLAGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def update_tokenizer(folder: Path, tokenizer: Any) -> None:
    """`folder` has the base's files, and its final config.json, by which AutoTokenizer may pick a class."""
    steps = _steps(tokenizer.backend_tokenizer)
    has_new_ids = not (folder / _CORE).exists() or _steps(Tokenizer.from_file(str(folder / _CORE))) != steps
    if has_new_ids or tokenizer.chat_template not in (None, _own_template(folder)):
        for path in [*folder.glob("tekken.json"), *folder.glob("tokenizer.model.v*")]:
            path.unlink()  # Mistral's own library would be given these, and it has its own tokens and template.
    if has_new_ids:
        _write_tokens(folder, tokenizer)
    if tokenizer.chat_template:
        _write_template(folder, tokenizer.chat_template)
    _write_roles(folder, tokenizer)
    with editing(folder / _CONFIG) as config:  # Converters use transformers 4, which knows these by other names.
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        names_class = config.get("tokenizer_class") not in (None, "TokenizersBackend")
    if not (names_class and _loads_as(folder, tokenizer, steps)):
        _load_whole(folder, tokenizer, steps)


def update_processor(folder: Path, processor: ProcessorInfo) -> None:
    """transformers 5 keeps the image processor's settings inside the processor's, and servers read the older file."""
    with editing(folder / "processor_config.json") as config:
        config |= processor.options | {"processor_class": processor.name}
        if "image_processor" in config:
            config["image_processor"] = processor.image_processor
    with editing(folder / "preprocessor_config.json") as config:
        config.clear()
        config |= processor.image_processor | {"processor_class": processor.name}
    if processor.chat_template:
        _write_template(folder, processor.chat_template)


def _steps(core: Tokenizer) -> dict[str, Any]:
    """All that decides the ids of a text, and the text of ids."""
    described = json.loads(core.to_str(), object_hook=lambda step: step | {"trim_offsets": None})
    steps = {name: described[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")}
    return steps | {"probe": core.encode("a").ids}  # Equal post-processors have many spellings.


def _loads_as(folder: Path, tokenizer: Any, steps: dict[str, Any]) -> bool:
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        loaded_steps = _steps(loaded.backend_tokenizer)
    except Exception:  # The base's config may name a class that is in its own code, or that needs another library.
        return False
    return loaded_steps == steps and _roles(loaded) == _roles(tokenizer)


def _roles(tokenizer: Any) -> dict[str, str | None]:
    return {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}


def _write_tokens(folder: Path, tokenizer: Any) -> None:
    """A tokenizer.model still holds: those who read it take added tokens from the files beside it."""
    tokenizer.backend_tokenizer.save(str(folder / _CORE))
    added = dict(sorted(tokenizer.added_tokens_decoder.items()))
    with editing(folder / _CONFIG) as config:
        config["added_tokens_decoder"] = {
            str(number): {flag: getattr(token, flag) for flag in _FLAGS} for number, token in added.items()
        }
    if (folder / _ADDED).exists():
        with editing(folder / _ADDED) as ids:
            ids.clear()
            ids |= {token.content: number for number, token in added.items() if number >= tokenizer.vocab_size}


def _write_roles(folder: Path, tokenizer: Any) -> None:
    for name in (_CONFIG, _ROLES) if (folder / _ROLES).exists() else (_CONFIG,):
        with editing(folder / name) as values:
            values.pop("auto_map", None)  # The tokenizer needs no code.
            for role, token in _roles(tokenizer).items():
                known = values.get(role)
                if token != (known["content"] if isinstance(known, dict) else known):
                    values[role] = token


def _write_template(folder: Path, template: str | dict[str, str]) -> None:
    """As Jinja files, and in every config where the base has one, since readers differ in which they prefer."""
    shutil.rmtree(folder / TEMPLATES, ignore_errors=True)
    for name, text in template.items() if isinstance(template, dict) else [("default", template)]:
        path = folder / (_TEMPLATE if name == "default" else f"{TEMPLATES}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
    if isinstance(template, dict):  # A processor refuses this file beside named templates.
        (folder / "chat_template.json").unlink(missing_ok=True)
    for name in (_CONFIG, "chat_template.json", *PROCESSOR_CONFIGS):
        with editing(folder / name) as values:
            if "chat_template" in values and name == _CONFIG and isinstance(template, dict):
                values["chat_template"] = [{"name": key, "template": text} for key, text in template.items()]
            elif "chat_template" in values:
                values["chat_template"] = template


def _own_template(folder: Path) -> Any:
    path = folder / _TEMPLATE
    return path.read_text("utf-8") if path.exists() else read_json(folder / _CONFIG).get("chat_template")


def _load_whole(folder: Path, tokenizer: Any, steps: dict[str, Any]) -> None:
    """Names the plain class, which loads tokenizer.json as it is. Others build some steps anew."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "config.json", scratch)
        save_tokenizer(tokenizer, Path(scratch))
        plain = read_json(Path(scratch, _CONFIG))
    with editing(folder / _CONFIG) as config:
        config |= {name: plain[name] for name in _HOW_TO_LOAD if name in plain}
    if _loads_as(folder, tokenizer, steps):
        return
    for name in (_ROLES, _ADDED):  # The base's other settings change the ids too, so none of them stays.
        (folder / name).unlink(missing_ok=True)
    with editing(folder / _CONFIG) as config:
        template = {"chat_template": config["chat_template"]} if "chat_template" in config else {}
        config.clear()
        config |= plain | template
    _write_tokens(folder, tokenizer)
