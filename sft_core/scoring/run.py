"""Scores all rows of a version."""

import contextlib

import transformers

from sft_core.config.scoring import Scoring
from sft_core.data.results import ScoreResult
from sft_core.loader.dataset import Dataset
from sft_core.store.lease import reading
from sft_core.store.manifest import read_manifest
from sft_core.store.scores import FOLDER, ScoreStore
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks
from sft_core.train.frozen import FrozenModel, identify
from sft_core.train.locate import locate_model
from sft_core.train.missing_scores import Wanted, score_missing
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.precision import compute_dtype


def score_version(url: str, version: str | None, settings: Scoring, ranks: Ranks) -> ScoreResult:
    """All ranks call this together."""
    transformers.logging.disable_progress_bar()
    store = Store(url)
    manifest = ranks.from_first(read_manifest(store, version))
    with reading(store, manifest.version) if ranks.is_first else contextlib.nullcontext():
        tokenizer = Dataset(store, manifest).tokenizer()
        named = PretrainedModel(
            settings.model, settings.revision, settings.trust_remote_code, config_overrides=settings.config_overrides
        )
        base = locate_model(named, manifest, tokenizer)
        base, dtype = base.at(ranks.from_first(base.commit())), compute_dtype(settings.precision, ranks.device)
        model = FrozenModel.plan(base, store, manifest, tokenizer, dtype, ranks, settings.load_in_4bit)
        scores = ScoreStore([store], model.fingerprint(identify(base, ranks)), model.checked_top_k(settings.top_k))
        wanted = Wanted(store, manifest.shards)
        scored = score_missing(wanted, scores, lambda: model.scorer(settings.sharding == "fsdp"), ranks).scored
    return ScoreResult(
        scored=scored,
        reused=wanted.total - scored,
        dataset_version=manifest.version,
        fingerprint=scores.model,
        top_k=scores.top_k,
        folder=store.url(f"{FOLDER}/{scores.model}"),
    )
