"""Our loader in `transformers.Trainer` and the trainers that are built on it."""

import contextlib
import logging
import math
from pathlib import Path
from typing import Any

import orjson

from sft_core import progress
from sft_core.errors import SftError
from sft_core.loader.dataset import Dataset, in_use, meaning_beyond_labels

_ORDER_FILE = "loader-order.json"


def with_loader(trainer: type, dataset: Dataset, **options: Any) -> type:
    """A subclass of `trainer` that trains on `dataset`. The options are those of `Dataset.loader`."""
    from sft_core.loader.loader import differences, drop_last_step

    _check_plain_sft(trainer, dataset)

    class WithLoader(trainer):  # type: ignore[misc]
        _drops_last_step, _needs_probe = False, options.get("batching") == "packing"

        def __init__(self, *arguments: Any, **named: Any) -> None:
            if any(base.__module__.startswith("trl.") for base in trainer.__mro__):
                import datasets

                # TRL demands rows of its own, which are never read.
                named["train_dataset"] = datasets.Dataset.from_list([{"input_ids": [0, 0], "labels": [0, 0]}])
            super().__init__(*arguments, **named)

        def get_train_dataloader(self) -> Any:
            settings = self.args
            loader = dataset.loader(
                **{
                    "batch_size": settings.per_device_train_batch_size,
                    "seed": settings.seed if settings.data_seed is None else settings.data_seed,
                    "num_workers": settings.dataloader_num_workers,
                }
                | options
            )
            return drop_last_step(loader) if self._drops_last_step else loader

        def training_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **named: Any) -> Any:
            if self._needs_probe:
                size = options.get("batch_size", self.args.per_device_train_batch_size)
                if _packed_rows_leak(model, size, self.args.device, is_rounded=self.args.bf16 or self.args.fp16):
                    raise SftError('This model lets packed rows see each other. Use batching="bucketing".')
                self._needs_probe = False
            # DataParallel cannot split the tensor that a packed batch has for this.
            return super().training_step(model, inputs | {"use_cache": False}, *arguments, **named)

        def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
            """Trainer resumes by counting batches, which is exact only in the same order."""
            self._drops_last_step = False
            loader, path = self.get_train_dataloader(), Path(self.args.output_dir, _ORDER_FILE)
            if resume_from_checkpoint and path.exists():
                if changed := "; ".join(differences(orjson.loads(path.read_bytes()), loader.state_dict())):
                    raise SftError(f"The checkpoint is from another order of batches: {changed}. Restore that.")
            elif self.args.should_save:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(orjson.dumps(loader.state_dict()))
            self._drops_last_step = _had_shorter_epochs(resume_from_checkpoint, self.args, len(loader))
            with contextlib.ExitStack() as stack:
                if self.is_world_process_zero():
                    with progress.listening(_log):
                        stack.enter_context(in_use(dataset))
                return super().train(resume_from_checkpoint, *arguments, **named)

    return WithLoader


def _check_plain_sft(trainer: type, dataset: Dataset) -> None:
    """A model takes the further columns of a batch as keyword arguments, and ignores them without a word."""
    if meaning := meaning_beyond_labels(dataset):
        raise SftError(
            f"This dataset has {meaning}, which {trainer.__name__} would ignore: it trains on `labels` alone. "
            "Use `sft train`, or give `Dataset.loader` to a loop or trainer with a loss of your own."
        )


def _packed_rows_leak(model: Any, batch_size: int, device: Any, is_rounded: bool) -> bool:
    """Whether a row's logits change with the row before it. It takes no gradient, so any wrapper may hold the model.

    Flash attention finds the rows only in a batch of one sequence, so the size of the batch matters.
    """
    import torch

    row = torch.arange(4, device=device).repeat(min(batch_size, 2), 1)
    was_training, inputs = model.training, {"position_ids": row.repeat(1, 2), "use_cache": False}
    model.eval()
    with torch.no_grad():
        first, second = (model(input_ids=torch.cat([row + shift, row + 40], 1), **inputs).logits for shift in (50, 60))
    model.train(was_training)
    before, after = (first - second).float().abs().chunk(2, dim=1)
    is_rounded = is_rounded or next(model.parameters()).dtype != torch.float32
    return bool(after.mean() > before.mean() * (0.05 if is_rounded else 1e-4))


def _had_shorter_epochs(checkpoint: Any, settings: Any, batches: int) -> bool:
    """Whether a checkpoint's epochs lacked the last, smaller step, as those of earlier releases did.

    Trainer divides its step by one length for all epochs, so such a run goes on with the length that it had.
    """
    from transformers.trainer_utils import get_last_checkpoint

    folder = get_last_checkpoint(settings.output_dir) if checkpoint is True else checkpoint
    if not folder or not (path := Path(folder, "trainer_state.json")).is_file():
        return False
    state = orjson.loads(path.read_bytes())
    epochs, part = divmod(state["epoch"], 1)
    accumulation = settings.gradient_accumulation_steps
    steps, shorter = math.ceil(batches / accumulation), math.ceil((batches - 1) / accumulation)
    steps_if_shorter = epochs * shorter + round(part * (batches - 1)) // accumulation
    return bool(epochs and shorter < steps and state["global_step"] == steps_if_shorter)


def _log(event: progress.Event) -> None:
    logging.getLogger("sft_core").warning("%s", event.message)
