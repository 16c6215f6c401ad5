"""The reference of DPO and KTO. There is no second model: the first scores the rows before it is trained.

A resumed run has the reference too, until it loads its checkpoint, and scores what is missing.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sft_core.data.examples import REFERENCE, Examples
from sft_core.data.hashing import key_of
from sft_core.data.model_rows import rows_of
from sft_core.loader.dataset import shards_of
from sft_core.store.manifest import Block
from sft_core.store.row_hashes import hash_tokens
from sft_core.store.scores import ScoreStore, log_probs_of, serialize
from sft_core.train.frozen import fingerprint_of
from sft_core.train.job import Job
from sft_core.train.missing_scores import score_missing
from sft_core.train.objectives.preference import Preference
from sft_core.train.record import REFERENCE_SCORES
from sft_core.train.scorer import Scorer


def add_reference(job: Job, objective: Preference, scorer: Scorer) -> None:
    """From here on, the job's examples come with the reference's scores. All ranks call this together."""
    data = job.data
    model = fingerprint_of(job.base, job.base_weights, job.spec, job.memory.dtype, job.settings.seed, data.manifest)
    scores = ScoreStore([data.store, job.out], model, top_k=0)
    wanted = data.rows_of_the_run()._replace(view=objective.as_pairs)
    scores = score_missing(wanted, scores, lambda: scorer, job.ranks).scores
    data.add_columns(_Reference(scores, objective, data.manifest.version))
    blocks = [block for shard in shards_of(data.manifest, "val") for block in shard.blocks]
    if job.ranks.is_first and blocks:  # They travel with the model, for `sft eval`.
        tables = [file.read(0) for block in blocks for file in scores.files(block)]
        job.out.write(REFERENCE_SCORES, serialize(pa.concat_tables(tables)))


@dataclass(frozen=True)
class _Reference:
    scores: ScoreStore
    objective: Preference
    version: str
    """KTO's partners depend on it."""

    def key(self, block: Block) -> str:
        return key_of(self.version, [file.name for file in self.scores.files(block)])

    def add_to(self, examples: Examples, block: Block) -> Examples:
        """An example that the run will not read has NaN."""
        is_scored, table = self.scores.read(block, hash_tokens(rows_of(self.objective.as_pairs(examples))))
        log_probs = np.full(len(is_scored), np.nan)
        log_probs[is_scored] = log_probs_of(table)
        return examples.with_columns(**{REFERENCE: log_probs.reshape(-1, 2)})
