"""What every model of an evaluation is asked: the same rows, the same questions, and the same room to answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sft_core import progress
from sft_core.config.evaluation import EvaluationSettings
from sft_core.config.metric_names import result_name
from sft_core.data.examples import Examples
from sft_core.data.model_rows import rows_of
from sft_core.evaluation.answers import Answer, AnswerReader
from sft_core.evaluation.likelihood import Scored, has_preferences, tally_likelihoods, tally_rewards
from sft_core.evaluation.metric import Case, Metric
from sft_core.evaluation.metrics import choose_metrics
from sft_core.evaluation.questions import Question
from sft_core.evaluation.rows import ValidationRows, sample
from sft_core.evaluation.scoring import Sheet, SourceSheet, tally_cases
from sft_core.evaluation.serving.chats import ChatTemplate
from sft_core.store.row_hashes import hash_tokens

_ROWS_TO_PICK_METRICS = 2000
_ROOM_FOR_A_NUMBER, _ROOM_FOR_A_TASK = 512, 128
"""A model may work a number out, or put a label in a sentence, where the reference has nothing else."""
_ROOM_TO_REASON = 4096
_OF_ANY_TEXT = {"stop_rate", "exact_match", "chrf"}


class Contestant(NamedTuple):
    """A model that is ready."""

    answer: Callable[[Sequence[Question], Sequence[int]], list[Answer]]
    """Greedily, each within its number of new tokens."""
    score: Callable[[Examples], Scored] | None
    """A server gives no log-probabilities."""


@dataclass(frozen=True)
class _Item:
    question: Question
    reference: Answer
    prompt: str


class Exam:
    def __init__(
        self, rows: dict[str, ValidationRows], tokenizer: Any, stop_ids: list[int], settings: EvaluationSettings
    ) -> None:
        self._rows, self._settings = rows, settings
        reader, most_rows = AnswerReader(tokenizer), max(settings.generations, _ROWS_TO_PICK_METRICS)

        def item(question: Question) -> _Item:
            ids = question.answer[:-1] if question.answer[-1] in stop_ids else question.answer
            prompt = tokenizer.decode(question.prompt)
            return _Item(question, reader.read(tokenizer.decode(ids), prompt), prompt)

        items = {
            source: list(map(item, found.questions(most_rows if settings.generations else 0)))
            for source, found in rows.items()
        }
        references = {source: [item.reference for item in found] for source, found in items.items()}
        has_calls = any(reference.calls for found in references.values() for reference in found)
        template = ChatTemplate(tokenizer)

        def offers_tools(source: str) -> bool:
            return has_calls and any(template.may_offer_tools(item.question.prompt) for item in self._items[source])

        self._items = {source: sample(found, settings.generations) for source, found in items.items()}
        self._metrics = {
            source: choose_metrics(found, settings.metric, offers_tools=offers_tools(source))
            for source, found in references.items()
        }

    @property
    def row_count(self) -> int:
        return sum(map(len, self._rows.values()))

    def give_to(self, model: Contestant) -> Sheet:
        if model.score:
            progress.report(progress.Event("loss", total=self.row_count))
        scored = {source: model.score(rows.examples) for source, rows in self._rows.items() if model.score and rows}
        answers, sheet = iter(self._answers(model)), {}
        for source, items in self._items.items():
            cases = [Case(next(answers), item.reference, item.question.row | {"prompt": item.prompt}) for item in items]
            tallies, generations = tally_cases(cases, self._metrics[source])
            rows, log_probs = self._rows[source], None
            if source in scored:
                tallies, log_probs = tally_likelihoods(rows, scored[source]) | tallies, scored[source].log_probs
            sheet[source] = SourceSheet(len(rows), rows.left_out, tallies, generations, log_probs)
        return sheet

    def add_rewards(self, sheet: Sheet, against: Sheet | None, stored: dict[int, float]) -> None:
        """For preferences. The reference is the other model, or else the one whose scores the model's run stored."""
        for source, rows in self._rows.items():
            log_probs = sheet[source].log_probs
            if log_probs is None or not has_preferences(rows.examples):
                continue
            reference = against[source].log_probs if against else None
            if reference is None:
                reference = np.array([stored.get(key, np.nan) for key in hash_tokens(rows_of(rows.examples)).tolist()])
            if not np.isnan(reference).any():
                sheet[source].tallies.update(tally_rewards(rows, log_probs - reference))

    def notes(self, sheets: list[Sheet]) -> Iterator[str]:
        if left_out := sum(rows.left_out for rows in self._rows.values()):
            yield f"Left out {left_out:,} validation row(s) that were trained on."
        if not all(each.stopped for sheet in sheets for part in sheet.values() for each in part.generations):
            yield "An answer that was cut off counts as wrong. --max-new-tokens gives more room."
        scored = {metric.name for part in sheets[0].values() for metric in part.tallies}
        for metric in self._settings.metric:
            if isinstance(metric, str) and result_name(metric) not in scored:
                yield f"{result_name(metric)} has no score, since no answer or row that it applies to was scored."

    def _answers(self, model: Contestant) -> list[Answer]:
        """Of all sources together. An answer that is cut off while it reasons is asked for again, with room to."""
        items = [(item, self._metrics[source]) for source, found in self._items.items() for item in found]
        questions, limit = [item.question for item, _ in items], self._settings.max_new_tokens
        rooms = [limit or _room(item, metrics) for item, metrics in items]
        answers: dict[int, Answer] = {}

        def ask(places: Sequence[int], more: int) -> None:
            if places:
                progress.report(progress.Event("generate", total=len(places)))
                found = model.answer([questions[place] for place in places], [rooms[place] + more for place in places])
                answers.update(zip(places, found, strict=True))

        ask(range(len(items)), 0)
        had_no_room = [place for place, (item, _) in enumerate(items) if not (limit or item.reference.reasoning)]
        ask([place for place in had_no_room if _was_reasoning(answers[place])], _ROOM_TO_REASON)
        return list(answers.values())


def _room(item: _Item, metrics: list[Metric]) -> int:
    """The new tokens after which an answer has not stopped."""
    tasks = {metric.name for metric in metrics} - _OF_ANY_TEXT
    least = _ROOM_FOR_A_NUMBER if "number" in tasks else _ROOM_FOR_A_TASK if tasks else 0
    return max(2 * len(item.question.answer) + 32, least) + (_ROOM_TO_REASON if item.reference.reasoning else 0)


def _was_reasoning(answer: Answer) -> bool:
    return not answer.stopped and bool(answer.reasoning)
