"""The teacher of a distillation. It scores the rows and is gone before the student is loaded."""

import gc
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sft_core.config.training import Training
from sft_core.data.examples import TEACHER_IDS, TEACHER_LOG_PROBS, Examples, Per
from sft_core.data.hashing import key_of
from sft_core.errors import SftError
from sft_core.store.manifest import Block
from sft_core.store.row_hashes import hash_tokens
from sft_core.store.scores import ScoreStore, Top, top_of
from sft_core.store.storage import Store
from sft_core.train.checkpoint.state import BaseWeights
from sft_core.train.data import TrainingData
from sft_core.train.distributed import Ranks
from sft_core.train.frozen import FrozenModel
from sft_core.train.locate import locate_model
from sft_core.train.missing_scores import score_missing
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.vocabulary import Vocabulary, has_own_tokenizer


@dataclass(frozen=True)
class Teacher:
    model: FrozenModel
    top_k: int
    shared_ids: int
    """The student has the teacher's ids below this. Models of one family pad their vocabularies differently."""

    @classmethod
    def plan(
        cls,
        settings: Training,
        commit: str | None,
        data: TrainingData,
        tokenizer: Any,
        student: Vocabulary,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> "Teacher":
        """Stops if its vocabulary is not the dataset's. All ranks call this together."""
        named = PretrainedModel(str(settings.teacher), commit, settings.trust_remote_code)
        base = locate_model(named, data.manifest, tokenizer)
        base = base.at(ranks.from_first(base.commit()))
        try:
            model = FrozenModel.plan(base, data.store, data.manifest, tokenizer, dtype, ranks)
        except SftError as error:
            raise type(error)(f"{base.name} cannot be the teacher. {error}") from None
        own = model.vocabulary
        lacking = [number for number in own.added_ids if number != data.manifest.tokenizer.pad_id]
        if lacking or model.spec.vocab_size or not (has_own_tokenizer(base) or own.head_rows == student.head_rows):
            found = f"it lacks {tokenizer.decode(lacking[:1])}" if lacking else f"it has {own.head_rows:,} tokens"
            raise SftError(
                f"The teacher {base.name} has another vocabulary than the dataset: {found}. Name a teacher with the "
                "student's tokenizer, or run `sft prepare` with a template that adds no token."
            )
        shared = student.size if own.own_size > student.size else student.head_rows
        return cls(model, model.checked_top_k(settings.teacher_top_k), min(shared, student.head_rows))

    def add_scores(self, weights: BaseWeights, data: TrainingData, out: Store, sharded: bool) -> None:
        """From here on, the examples come with the teacher's top k. All ranks call this together."""
        scores = ScoreStore([data.store, out], self.model.fingerprint(weights), self.top_k)
        filled = score_missing(data.rows_of_the_run(), scores, lambda: self.model.scorer(sharded), self.model.ranks)
        gc.collect()  # A model is held in reference cycles.
        torch.cuda.empty_cache()
        data.add_columns(_TopTokens(filled.scores, self.shared_ids))


@dataclass(frozen=True)
class _TopTokens:
    scores: ScoreStore
    shared_ids: int

    def key(self, block: Block) -> str:
        return key_of(self.scores.top_k, self.shared_ids, [file.name for file in self.scores.files(block)])

    def add_to(self, examples: Examples, block: Block) -> Examples:
        """An example that the run will not read has NaN."""
        is_scored, table = self.scores.read(block, hash_tokens(examples))
        is_scored, k = np.repeat(is_scored, np.diff(examples.offsets(Per.TARGET))), self.scores.top_k
        ids, log_probs = np.zeros((len(is_scored), k), np.int32), np.full((len(is_scored), k + 1), np.nan, np.float16)
        if len(table):
            ids[is_scored], log_probs[is_scored] = _within(top_of(table), self.shared_ids)
        return examples.with_columns(**{TEACHER_IDS: ids}).with_columns(**{TEACHER_LOG_PROBS: log_probs})


def _within(top: Top, shared_ids: int) -> Top:
    """Tokens that the student lacks join the rest. Their places repeat another id, with a log-probability of -inf."""
    is_lacking = top.ids >= shared_ids
    if not is_lacking.any():
        return top
    log_probs = top.log_probs.astype(np.float32)
    lacking = np.logaddexp.reduce(np.where(is_lacking, log_probs[:, :-1], -np.inf), axis=1)
    log_probs[:, -1] = np.logaddexp(log_probs[:, -1], lacking)
    log_probs[:, :-1][is_lacking] = -np.inf
    another = np.minimum(top.ids.min(axis=1, keepdims=True), shared_ids - 1)
    return Top(np.where(is_lacking, another, top.ids), log_probs)
