"""What a run will do, found without loading any weights: its data, its steps, and where it resumes."""

import contextlib
import math
import signal
from collections.abc import Iterator
from typing import Any

import torch

from sft_core.config.training import Training
from sft_core.errors import SftError
from sft_core.loader.batches import Batches
from sft_core.loader.dataset import Dataset
from sft_core.loader.loader import Loader, differences
from sft_core.store.manifest import Manifest, list_versions, read_manifest
from sft_core.store.storage import Store
from sft_core.train import checkpoints, vocabulary
from sft_core.train.model import PretrainedModel, uses_bf16
from sft_core.train.out_folder import check_out
from sft_core.train.ranks import Ranks

_FIXED = (
    *("model", "revision", "load_in_4bit", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("learning_rate", "schedule", "warmup_fraction", "weight_decay", "max_grad_norm"),
)
"""Settings that a resumed run must keep. The loader checks those of the order."""


class Plan:
    def __init__(self, url: str, version: str | None, settings: Training, ranks: Ranks) -> None:
        self.settings, self.ranks, self.out, self.data = settings, ranks, Store(settings.out), Store(url)
        check_out(settings)
        self.checkpoint = checkpoints.find_latest(self.out)
        # A newer version may have been published since the run began.
        started_on = self.checkpoint.loader["version"] if self.checkpoint else None
        version_in_use = version or (started_on if started_on in list_versions(self.data) else None)
        self.manifest = read_manifest(self.data, version_in_use)
        dataset = Dataset(self.data, self.manifest)
        self.tokenizer = dataset.tokenizer()
        self.global_batch = settings.global_batch_size or (settings.batch_size or 8) * ranks.count
        self.train = self._train_loader(dataset)
        size = min(settings.batch_size or 8, self.global_batch // ranks.count)
        self.val = validation_loaders(self.data, self.manifest, batch_size=size, **self._loader_options())
        epochs = settings.epochs or (math.inf if settings.max_steps else 1)
        self._dropped_steps = self._count_dropped_steps()
        self.steps = int(min(epochs * len(self.train) - self._dropped_steps, settings.max_steps or math.inf))
        if self.checkpoint:
            self._check_resumable(self.checkpoint, version)
            self.train.load_state_dict(self.checkpoint.loader)

        self.began_in_format_1 = bool(self.checkpoint and self.checkpoint.began_in_format_1)
        self.base = PretrainedModel(
            settings.model, settings.revision, settings.trust_remote_code, settings.attention, self.began_in_format_1
        )
        self.bf16 = uses_bf16(settings.precision, ranks.device)
        self._check_supported()
        self.new_tokens = vocabulary.new_tokens(self.base, self.manifest, self.tokenizer)
        vocabulary.check_positions(self.base, self.manifest)

    @property
    def dtype(self) -> torch.dtype:
        """Of the pretrained weights. Trained ones stay in fp32, where small updates are not rounded away."""
        return torch.bfloat16 if self.bf16 and self.settings.lora_rank else torch.float32

    @property
    def trained_token_ids(self) -> list[int]:
        """Under LoRA. A base model may never have seen these, so their embeddings are trained."""
        template = self.manifest.tokenizer.template_ids
        if self.began_in_format_1:
            return template
        named = self.tokenizer.convert_tokens_to_ids(self.manifest.recipe.get("control_tokens", []))
        return sorted({*template, *named, *self.new_tokens})

    @property
    def epochs(self) -> float:
        """How many times the run reads the training rows."""
        with self._batches() as batches:
            whole, steps = divmod(self.steps + self._dropped_steps, len(batches))
            return whole + steps * self.global_batch / batches.item_count

    def position(self, step: int) -> tuple[int, int]:
        """The loader's epoch and step for a step that is still to come."""
        return divmod(step + self._dropped_steps, len(self.train))

    def first_row(self) -> torch.Tensor:
        """[tokens] of this rank's first sequence, with any padding."""
        with self._batches() as batches:
            return batches[0, 0]["input_ids"][0, : self.manifest.longest_row]

    def notes(self) -> Iterator[str]:
        if not vocabulary.has_own_tokenizer(self.base):
            yield f"{self.base.name} has no tokenizer, so only its size is checked."

    def _batches(self) -> "contextlib.closing[Batches]":
        """Reading from these leaves the loader's place alone."""
        assert isinstance(self.train.dataset, Batches)
        return contextlib.closing(self.train.dataset)

    def _loader_options(self) -> dict[str, Any]:
        return {
            "rank": self.ranks.index,
            "world_size": self.ranks.count,
            "seed": self.settings.seed,
            "batching": self.settings.batching,
        }

    def _train_loader(self, dataset: Dataset) -> Loader:
        size, rest = divmod(self.global_batch, self.ranks.count)
        if rest:
            raise SftError(
                f"--global-batch-size {self.global_batch} cannot be shared by {self.ranks.count} processes. "
                "Use a multiple of that."
            )
        loader = dataset.loader("train", size, num_workers=self.settings.loader_workers, **self._loader_options())
        loader.worker_init_fn = _ignore_sigterm
        if not len(loader):
            raise SftError(f"{self.data.root} has no training rows. Run `sft prepare` with a source that is trained.")
        return loader

    def _count_dropped_steps(self) -> int:
        """Earlier releases dropped an epoch's last, smaller step. Epochs that ended in that way are done."""
        if self.checkpoint is None or differences(self.checkpoint.loader, self.train.state_dict()):
            return 0
        place = self.checkpoint.loader
        return int(place["epoch"] * len(self.train) + place["step"] - self.checkpoint.step)

    def _check_resumable(self, checkpoint: checkpoints.Checkpoint, version: str | None) -> None:
        defaults = {name: field.default for name, field in Training.model_fields.items()}
        changed = differences(defaults | checkpoint.settings, self.settings.model_dump(), _FIXED)
        changed += differences(checkpoint.loader, self.train.state_dict())
        if checkpoint.step > self.steps:
            changed.append(f"it has done {checkpoint.step} steps, and this run has {self.steps}")
        if version is None and checkpoint.step == self.steps:
            latest = read_manifest(self.data).version
            if latest != self.manifest.version:
                changed.append(f"it finished on version {self.manifest.version}, not {latest}")
        if changed:
            raise SftError(
                f"{self.out.root} holds another run: {'; '.join(changed)}. Restore that, or use a new --out."
            )

    def _check_supported(self) -> None:
        method, settings = self.base.quantization, self.settings
        if settings.attention.startswith(("flash", "flex")) and self.ranks.device.type == "cpu":
            raise SftError(f"{settings.attention} trains only on a GPU. Use --attention sdpa.")
        if settings.attention.startswith("flash") and not self.bf16:
            raise SftError(f"{settings.attention} needs --precision bf16. Set that, or use --attention sdpa.")
        if method and (method != "bitsandbytes" or not settings.lora_rank or settings.sharding == "fsdp"):
            raise SftError(
                f"The weights of {settings.model} are quantized by {method}, and cannot be trained in this way. "
                "Name a copy in bf16. With --lora-rank and --load-in-4bit it needs as little memory."
            )


def validation_loaders(store: Store, manifest: Manifest, **options: Any) -> dict[str, Loader]:
    """One for each source that has validation rows."""
    loaders = {}
    for source in manifest.sources:
        if shards := [shard for shard in manifest.shards if (shard.source, shard.split) == (source, "val")]:
            loaders[source] = Dataset(store, manifest.model_copy(update={"shards": shards})).loader("val", **options)
    return loaders


def _ignore_sigterm(worker: int) -> None:
    """Schedulers signal a job's every process. Loader workers must live until the step is done and saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
