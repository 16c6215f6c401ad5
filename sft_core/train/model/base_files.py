"""Copies those files of a base model that still hold for a tuned one, and edits the JSON among them."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from sft_core.errors import SftError, first_line
from sft_core.train.model.load import PretrainedModel

TEMPLATES = "additional_chat_templates"
"""The one subfolder that is copied. Others hold further copies of the weights, or a run's checkpoints and logs."""
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)
_LEFT_BEHIND = re.compile(
    r"""
    \..*
    # The old weights in any form, a trainer's state, and what describes or signs them.
    | .*\.(safetensors|bin|pt|pth|ckpt|distcp|h5|keras|msgpack|ot|pb|tflite|mlmodel|nemo|np[yz]|pkl|gguf|llamafile)
    | .*\.(onnx.*|index\.json|sig|sha256|md5|chk) | consolidated.* | params\.json
    | (adapter|quant|quantize|quantization|hf_quant)_config\.json | checkpoint\.json
    # The card of the base, its pictures, and the records and data of the run that made it.
    | readme.* | .*\.(png|jpe?g|gif|svg|webp|mp4|pdf|html|ipynb)
    | (training|eval|current|trainer_state|.*results)\.json | events\.out\..*
    | .*\.(jsonl|parquet|arrow|[ct]sv|log|zip|tar|gz|zst)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def copy_base_files(base: PretrainedModel, folder: Path) -> None:
    """From the Hub, only these are fetched."""
    for name in _file_names(base):
        parent, _, own = name.rpartition("/")
        if parent in ("", TEMPLATES) and not _LEFT_BEHIND.fullmatch(own) and (path := base.find_file(name)):
            (folder / parent).mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _file_names(base: PretrainedModel) -> list[str]:
    if os.path.isdir(base.path):
        return _names_in(Path(base.path))
    try:
        return HfApi().list_repo_files(base.path, revision=base.revision)
    except Exception:  # Offline, or on a mirror that lists nothing, the model loads all the same.
        cached = _names_in(Path(str(base.find_file("config.json"))).parent)
        return sorted({*cached, *TOKENIZER_FILES, *PROCESSOR_CONFIGS, "generation_config.json"})


def _names_in(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise SftError(f"{path.name} of the model is not a JSON object: {first_line(error)}. Fix it.") from None


@contextlib.contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """Gives a JSON file's values to change. If none does change, the file keeps its bytes, or stays absent."""
    values = read_json(path)
    yield values
    if values != read_json(path):
        path.write_text(json.dumps(values, ensure_ascii=False, indent=2) + "\n", "utf-8")
