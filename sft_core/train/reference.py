"""The reference's scores, for DPO and KTO. There is no second model: the first scores the rows before it is trained.

They are kept in `out`. A resumed run has the reference too, until it loads its checkpoint, and scores what is missing.
"""

import contextlib
import math
import time
from collections.abc import Iterator

from sft_core import progress
from sft_core.data.hashing import key_of
from sft_core.errors import SftError
from sft_core.loader.batches import Batches, Items
from sft_core.store.row_hashes import hash_tokens
from sft_core.store.scores import RowScores
from sft_core.train.batching import prefetched
from sft_core.train.job import Job
from sft_core.train.record import REFERENCE_SCORES
from sft_core.train.runner import Batch
from sft_core.train.trainer import Trainer

_SECONDS_BETWEEN_SAVES = 120


def score_reference(job: Job, trainer: Trainer) -> dict[int, float]:
    """The log-probability of each row that the run will meet, by its hash. All ranks call this together.

    Rows are scored in the passes of the first epoch, so that even their rounding is that of training.
    """
    ranks, scores = job.ranks, _kept_scores(job)
    known, saved, saved_at = scores.log_probs, len(scores.log_probs), time.monotonic()

    def save() -> None:
        nonlocal saved, saved_at
        if ranks.is_first and len(known) > saved:
            job.out.write(REFERENCE_SCORES, scores.serialize())
        saved, saved_at = len(known), time.monotonic()

    steps = min(job.data.steps, len(job.data.train))
    if ranks.is_first:
        progress.report(progress.Event("reference", total=steps + sum(map(len, job.data.val.values()))))
    with contextlib.closing(prefetched(_items(job, steps), trainer.lay_out, ranks.device)) as batches:
        for batch in batches:
            for part in filter(None, (batch, batch.mismatched)):
                if ranks.any(_has_new_rows(part, known)):
                    _add(job, known, ranks.gather(trainer.runner.log_probs(part)))
            if ranks.is_first:
                progress.report(progress.Event("reference", 1))
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save()
    save()
    return known


def _kept_scores(job: Job) -> RowScores:
    """Those of another model, or of another precision, are of no use."""
    spec, settings, base = job.spec, job.settings, job.base_weights
    weights = base.fingerprint or base.commit or settings.model, settings.config_overrides, spec.load_in_4bit
    new_embeddings = spec.vocab_size and (spec.vocab_size, settings.seed)
    model = key_of(weights, new_embeddings, str(job.memory.dtype), str(spec.base_dtype(job.memory.dtype)))
    if data := job.out.read_if_present(REFERENCE_SCORES):
        kept = RowScores.parse(data, job.out.url(REFERENCE_SCORES), "Move it away, and the run scores the rows again.")
        if kept.model == model:
            return kept
    return RowScores(model, {})


def _items(job: Job, steps: int) -> Iterator[Items]:
    """It leaves the training loader's place alone."""
    assert isinstance(job.data.train.dataset, Batches)
    with contextlib.closing(job.data.train.dataset) as batches:
        yield from (batches[0, step] for step in range(steps))
    for loader in job.data.val.values():
        yield from loader


def _has_new_rows(batch: Batch, known: dict[int, float]) -> bool:
    return any(key not in known for each in batch.microbatches for key in hash_tokens(each.rows))


def _add(job: Job, known: dict[int, float], of_ranks: list[dict[int, float]]) -> None:
    for key, log_prob in (entry for found in of_ranks for entry in found.items()):
        if not math.isfinite(log_prob):
            raise SftError(
                f"{job.base.name} gives a row a log-probability that is not finite, before any training. "
                "Check its weights, or try --precision fp32."
            )
        known.setdefault(key, log_prob)
