"""A run's `out`: whether the run may write there, and how its new model takes the place of an earlier one.

A folder with a checkpoint is a run's own. Any other must hold no model, and no file that training writes.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from sft_core.config.training import Training
from sft_core.errors import SftError
from sft_core.store import remote
from sft_core.store.outputs import claim
from sft_core.store.storage import TEMPORARY_PATTERN, Store
from sft_core.train.record import RECORD

CHECKPOINT_FOLDER = r"checkpoints/step-(\d{8,})/"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
METRICS, PICTURE, CARD = "metrics.jsonl", "loss.png", "README.md"
_STAGING = "checkpoints/new-model"
_OWN_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_UNFINISHED_CHECKPOINT = re.compile(rf"{CHECKPOINT_FOLDER}(\d+-\d+\.bin|state\.pt|{TEMPORARY_PATTERN})")
_MODEL_FILE = re.compile(
    r"""
    .*\.(safetensors|gguf|onnx)(\.index\.json)? | (pytorch|adapter|tf|flax)_model.* | consolidated\..*
    | (|adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)config\.json
    | tokenizer\.(json|model) | chat_template\.(jinja|json) | (special_tokens_map|added_tokens)\.json
    """,
    re.VERBOSE,
)
_REMEDY = "Use a new --out, or move that away."


def check_out(settings: Training, also: Iterable[str] = ()) -> None:
    """Stop if the run would harm a file that is not its own. `also` names further files that it will write."""
    out = Store(settings.out)
    if _is_same_folder(settings.model, out):
        raise SftError(f"--out {settings.out} is the model itself, which training would overwrite. Use a new --out.")
    if checkpoint_steps(out):
        return
    names = out.names()
    if RECORD in names and any(map(_OWN_WEIGHTS.fullmatch, names)):
        raise SftError(f"{out.root} holds a finished run, with no checkpoint to go on from. Use a new --out.")
    wanted = [*filter(_MODEL_FILE.fullmatch, names), *out.names("adapter"), RECORD, METRICS, *also]
    if METRICS not in names:  # A run that ended before its first checkpoint left that empty, beside its picture.
        wanted.append(PICTURE)
    in_checkpoints = (name for name in out.list("checkpoints") if re.match(CHECKPOINT_FOLDER, name))
    wanted += [name for name in in_checkpoints if not _UNFINISHED_CHECKPOINT.fullmatch(name)]
    claim(out, wanted, _REMEDY)


def checkpoint_folder(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def checkpoint_steps(out: Store) -> list[int]:
    """The steps of the whole checkpoints, in order."""
    matches = (re.fullmatch(CHECKPOINT_FOLDER + r"checkpoint\.json", name) for name in out.list("checkpoints"))
    return sorted(int(match[1]) for match in matches if match)


class ModelWriter:
    """Writes a model's files. Where there is a model already, the files wait aside until all are whole."""

    def __init__(self, out: Store) -> None:
        self._out = out
        self._old = [name for name in out.names() if name == RECORD or _OWN_WEIGHTS.fullmatch(name)]
        self._new: list[str] = []

    def add(self, name: str, file: Path) -> None:
        self._out.upload(f"{_STAGING}/{name}" if self._old else name, file)
        self._new.append(name)

    def commit(self) -> None:
        """A reader finds the old weights or the new, or for a moment no index, but never files of both."""
        if not self._old:
            return
        shares_names = INDEX in self._old and INDEX in self._new
        self._out.remove([RECORD, INDEX] if shares_names else [RECORD])
        for name in sorted(self._new, key=lambda name: name in (WEIGHTS, INDEX)):
            self._out.move(f"{_STAGING}/{name}", name)
        stale = sorted(set(self._old) - set(self._new), key=lambda name: name != INDEX)
        self._out.remove([*stale, *self._out.list(_STAGING)])


def _is_same_folder(model: str, out: Store) -> bool:
    spellings = {remote.absolute(model), os.path.expanduser(model)}  # After a link, they differ on "..".
    if not os.path.isdir(out.root):
        return not remote.is_local(out.root) and out.root in spellings
    return any(os.path.isdir(path) and os.path.samefile(path, out.root) for path in spellings)
