"""Loads and saves a model's tokenizer with transformers, so that its tokenizer.json decides the ids.

Given a class such as GPT2Tokenizer, transformers 5 takes only the vocabulary from that file, and builds the normalizer,
the pre-tokenizer and the decoder from the class. Many models name a class whose steps are not theirs. Only the plain
class, TokenizersBackend or PreTrainedTokenizerFast, loads the file whole.
"""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sft_core.errors import SftError, TransientError, first_line
from sft_core.store.failures import is_hub_outage

_PROBE = ["He's said:  1234567 ≠ 3.14!\n\n\t Ünï 日本語です。 Привет 👩‍🔬 \n x", "Hello there"]
_CHECK_THE_NAME = "Check the spelling: it is a folder, or a name on the Hugging Face Hub (set HF_TOKEN if it is gated)"
_LOADING_OPTIONS = ("auto_map", "fix_mistral_regex", "is_local", "local_files_only", "model_specific_special_tokens")


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    def tokenizer(self) -> Any:
        """Always one that tokenizer.json describes in full, so that workers and readers run no code of the model's."""
        from transformers import AutoTokenizer

        if os.path.isdir(self._path) and not has_tokenizer(self._path):
            raise SftError(f"The folder {self._path} holds no tokenizer. {_CHECK_THE_NAME}.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self._path, revision=self.revision, trust_remote_code=self.trust_remote_code, mistral_format=False
            )
            if tokenizer.eos_token is None and "tekken" in str(tokenizer.init_kwargs.get("vocab_file")):
                tokenizer = _from_tekken_alone(tokenizer.init_kwargs["vocab_file"])
        except Exception as error:  # transformers raises a dozen kinds, most of them plain OSError or ValueError.
            raise self._explain(error) from None
        if not (type(tokenizer).__module__.startswith("transformers.") and hasattr(tokenizer, "backend_tokenizer")):
            tokenizer = self._without_code(tokenizer)
        if published := self.read_json("tokenizer.json"):
            tokenizer = self._as_published(tokenizer, published)
        tokenizer.chat_template = tokenizer.chat_template or self.read_json("chat_template.json").get("chat_template")
        return tokenizer

    def stop_ids(self) -> list[int] | None:
        """Those on which the model stops generating. None if it does not say."""
        found = self.read_json("generation_config.json").get("eos_token_id")
        found = self.read_json("config.json").get("eos_token_id") if found is None else found
        return [found] if isinstance(found, int) else found

    def positions(self) -> int | None:
        """The longest row that the model takes. None if it does not say."""
        config = self.read_json("config.json")
        config = config.get("text_config") or config
        return config.get("max_position_embeddings") or config.get("n_positions")

    @property
    def _path(self) -> str:
        return os.path.expanduser(self.name)

    def _explain(self, error: Exception) -> SftError:
        if "trust_remote_code" in str(error) and not self.trust_remote_code:
            return SftError(f'The tokenizer "{self.name}" has code of its own. If you trust it, set trust_remote_code.')
        remedy = _CHECK_THE_NAME + (f', and that it has the revision "{self.revision}"' if self.revision else "")
        kind = TransientError if is_hub_outage(error) else SftError
        return kind(f'Cannot load the tokenizer "{self._path}": {first_line(error)}. {remedy}.')

    def _as_published(self, loaded: Any, published: dict[str, Any]) -> Any:
        """`loaded` supplies only what its class knows and the files do not say, such as which token is GPT-2's EOS."""
        from transformers import AddedToken, TokenizersBackend

        added = {token["content"]: token for token in published.get("added_tokens", [])}
        # transformers corrects the regex of those Mistral models that it knows to be wrong, but only when asked. It
        # goes by the model's type, so we ask only for Mistral's own vocabulary.
        options: dict[str, Any] = {"fix_mistral_regex": True} if "[INST]" in added else {}
        tokenizer = loaded
        if options or type(loaded) is not TokenizersBackend:
            options |= {"revision": self.revision or "main", "padding_side": loaded.padding_side}
            try:
                tokenizer = TokenizersBackend.from_pretrained(self._path, **options)
            except Exception as error:
                raise self._explain(error) from None
        core = tokenizer.backend_tokenizer
        for role, token in loaded.special_tokens_map.items():
            if role not in tokenizer.special_tokens_map and core.token_to_id(token) is not None:
                tokenizer.add_special_tokens({role: token})
        for token in tokenizer.added_tokens_decoder.values():  # tokenizer_config.json may have overridden their flags.
            if token.content in added:
                flags = {flag: added[token.content][flag] for flag in ("lstrip", "rstrip", "single_word", "normalized")}
                if any(getattr(token, flag) != value for flag, value in flags.items()):
                    core.add_tokens([AddedToken(token.content, special=token.special, **flags)])
        if getattr(core.model, "dropout", None):  # It would make the ids random.
            core.model.dropout = None
        return tokenizer

    def _without_code(self, original: Any) -> Any:
        """transformers converts SentencePiece and tiktoken files. The result must give the same ids."""
        from transformers import TokenizersBackend

        refusal = SftError(
            f'The tokenizer "{self.name}" has no tokenizer.json form. Convert it, and name the new folder.'
        )
        try:
            if hasattr(original, "backend_tokenizer"):
                plain = TokenizersBackend(tokenizer_object=original.backend_tokenizer, **original.special_tokens_map)
            else:
                plain = TokenizersBackend.from_pretrained(self._path, revision=self.revision or "main")
        except Exception:
            raise refusal from None
        texts = [*_PROBE, *(f"a{token}\nb" for token in original.all_special_tokens)]
        if any(plain.encode(text) != original.encode(text) for text in texts):
            raise refusal
        plain.chat_template = original.chat_template
        return plain

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        from transformers.utils.hub import cached_file

        try:
            path = cached_file(self._path, file, revision=self.revision)
            return dict(json.loads(Path(path).read_bytes())) if path else {}
        except OSError:
            return {}
        except (ValueError, TypeError) as error:
            raise SftError(f"{file} of {self.name} is not a JSON object: {first_line(error)}. Fix it.") from None


def _from_tekken_alone(path: str) -> Any:
    """Some of Mistral's models have no other file, and then AutoTokenizer gives no special token its role."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(path)
    tokenizer.add_bos_token = True
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """AutoTokenizer then gives the same ids, in transformers 4 and 5. Save any config.json into `folder` first."""
    from transformers import AutoTokenizer, TokenizersBackend

    core, path = tokenizer.backend_tokenizer, folder / "tokenizer_config.json"
    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False, mistral_format=False)
    core.no_truncation()
    core.no_padding()
    tokenizer.save_pretrained(folder)
    config = {name: value for name, value in json.loads(path.read_bytes()).items() if name not in _LOADING_OPTIONS}
    config = dict.fromkeys(("bos_token", "unk_token", "pad_token")) | config  # Or a class would add its default ones.
    # The rest is spelled as both major versions read it.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config["add_prefix_space"] = getattr(core.pre_tokenizer, "add_prefix_space", False)
    if unnamed := config.pop("extra_special_tokens", None):
        config["additional_special_tokens"] = unnamed
    roles = tokenizer.special_tokens_map.items()
    if named := {role: token for role, token in roles if role not in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}:
        config["extra_special_tokens"] = named
    _write_json(path, config)
    if (folder / "config.json").exists() and type(load()) is not TokenizersBackend:
        # Beside some types of model, such as qwen2, AutoTokenizer picks a class whatever the config names. Here this
        # key only makes that class load tokenizer.json whole. It lets no code run: only a caller can allow that.
        _write_json(path, config | {"trust_remote_code": True})
        if lost := _stripping_tokens(tokenizer) - _stripping_tokens(load()):
            raise SftError(
                f"Beside this type of model, transformers ignores that {', '.join(sorted(lost))} takes the white space "
                "around it, so the model would be served other ids. Turn lstrip and rstrip off in the tokenizer.json, "
                "and run `sft prepare` again."
            )


def _stripping_tokens(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.lstrip or token.rstrip}


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, ensure_ascii=False, indent=2, sort_keys=True), "utf-8")


def has_tokenizer(folder: str) -> bool:
    prefixes = ("tokenizer", "vocab", "spiece", "tekken", "tiktoken")
    return any(name.startswith(prefixes) for name in os.listdir(folder))
