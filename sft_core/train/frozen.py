"""A model that only scores, and the fingerprint under which any model's scores are kept."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sft_core.data.hashing import checksum, key_of
from sft_core.errors import SftError
from sft_core.images.reader import ImageReader
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train.checkpoint.state import BaseWeights
from sft_core.train.distributed import Ranks
from sft_core.train.memory import is_out_of_memory
from sft_core.train.model.build import build_model
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.loss_module import LossModule
from sft_core.train.model.positions import check_positions
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.vision import check_takes_images
from sft_core.train.model.vocabulary import Vocabulary, compare_tokens, size_to_grow_to
from sft_core.train.scorer import Scorer

_MOST_TOP_TOKENS = 2**28
"""In one block, whose scores are in memory together."""


def identify(base: PretrainedModel, ranks: Ranks) -> BaseWeights:
    """This reads a folder's weights. All ranks call it together."""
    fingerprint = ranks.from_first(base.fingerprint() if ranks.is_first else None)
    return BaseWeights(commit=base.commit(), fingerprint=fingerprint)


def fingerprint_of(
    base: PretrainedModel, weights: BaseWeights, spec: ModelSpec, dtype: torch.dtype, seed: int, manifest: Manifest
) -> str:
    """Of all that decides a model's outputs before it is trained. Its name does not, and nor does a new adapter."""
    config = checksum(Path(str(base.find_file("config.json"))).read_bytes())
    precision = str(dtype), str(spec.base_dtype(dtype)), spec.load_in_4bit
    new_embeddings = spec.vocab_size and (spec.vocab_size, seed)
    own = weights.fingerprint or weights.commit, config, base.config_overrides, precision, new_embeddings
    return key_of(*own, manifest.processor.key) if manifest.processor else key_of(*own)


@dataclass(frozen=True)
class FrozenModel:
    """It has been checked against a dataset, and its weights are not loaded yet."""

    base: PretrainedModel
    vocabulary: Vocabulary
    spec: ModelSpec
    dtype: torch.dtype
    manifest: Manifest
    ranks: Ranks
    images: ImageReader | None

    @classmethod
    def plan(
        cls,
        base: PretrainedModel,
        store: Store,
        manifest: Manifest,
        tokenizer: Any,
        dtype: torch.dtype,
        ranks: Ranks,
        load_in_4bit: bool = False,
    ) -> "FrozenModel":
        """Stops if the model cannot take the dataset's rows. All ranks call this together."""
        skeleton = base.skeleton(torch.float32)
        check_takes_images(base, skeleton, manifest)
        vocabulary = compare_tokens(base, skeleton, manifest, tokenizer)
        check_positions(base.name, base.config, manifest.longest_row)
        spec = ModelSpec(
            master_weights="bf16" if dtype == torch.bfloat16 else "fp32",
            vocab_size=size_to_grow_to(vocabulary, store, manifest, ranks),
            load_in_4bit=load_in_4bit,
        )
        return cls(base, vocabulary, spec, dtype, manifest, ranks, ImageReader.of(store, manifest))

    def fingerprint(self, weights: BaseWeights) -> str:
        return fingerprint_of(self.base, weights, self.spec, self.dtype, 0, self.manifest)

    def checked_top_k(self, top_k: int) -> int:
        """At most the whole vocabulary."""
        top_k = min(top_k, self.spec.vocab_size or self.vocabulary.head_rows)
        largest = max(block.tokens for shard in self.manifest.shards for block in shard.blocks)
        targets = min(largest, max(counts.trained_tokens for counts in self.manifest.splits.values()))
        if top_k * targets > _MOST_TOP_TOKENS:
            raise SftError(
                f"The top {top_k:,} would take up to {6 * top_k * targets / 1e9:,.1f} GB for one block of rows. "
                f"Ask for at most {_MOST_TOP_TOKENS // targets:,}."
            )
        return top_k

    def load(self, sharded: bool = False) -> LossModule:
        try:
            built = build_model(
                self.base, self.spec, self.ranks, self.dtype, sharded=sharded, frozen=True, images=self.images
            )
            return built.module.eval()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise SftError(f"{self.base.name} does not fit in memory. Name a copy that is quantized.") from None

    def scorer(self, sharded: bool) -> Scorer:
        return Scorer(self.load(sharded), self.base.name, self.ranks, self.manifest.tokenizer.pad_id)
