"""From the evidence on every row to the worst records, each with its reason and the adapter's own answer."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import transformers

from sft_core import progress
from sft_core.config.scoring import SuspectSearch
from sft_core.data.results import Suspect
from sft_core.data.schema import examples_of
from sft_core.data.secrets import masked
from sft_core.data.turns import Turns
from sft_core.errors import SftError
from sft_core.evaluation.answers import Answer
from sft_core.evaluation.local_model import LocalModel
from sft_core.evaluation.questions import Question, images_before
from sft_core.scoring.adapters import Adapters
from sft_core.scoring.empty_prompt import OPENING, empty_prompt
from sft_core.scoring.evidence import Suspicion
from sft_core.scoring.folds import FoldedBlock, Folds
from sft_core.scoring.judged_folds import JudgedFold, judge_folds
from sft_core.scoring.word_model import Opinion, WordModel
from sft_core.store.identities import PlacedRow, hash_ids, identities_of
from sft_core.store.manifest import Manifest
from sft_core.store.row_hashes import hash_rows
from sft_core.store.storage import Store
from sft_core.train.trained_rows import read_trained_rows

_PROMPT_CHARACTERS, _MOST_NEW_TOKENS = 400, 96
_FEWEST, _MOST, _ROWS_FOR_EACH = 10, 1000, 20


class _Candidate(NamedTuple):
    score: float
    evidence: Suspicion
    opinion: Opinion | None
    question: Question
    """The turn that the evidence is of."""
    place: PlacedRow
    split: str
    fold: int


def search(store: Store, manifest: Manifest, settings: SuspectSearch) -> list[Suspect]:
    transformers.logging.disable_progress_bar()
    folds = Folds(store, manifest, settings.folds, settings.seed)
    if next(folds.parts(), None) is None:
        raise SftError(f"{store.root} has no answer that is meant to be right, so none can be a suspect.")
    with tempfile.TemporaryDirectory() as scratch:
        adapters = Adapters(store.root, manifest.version, settings, Path(scratch))
    _check_untrained(adapters, folds)
    sample, tokenizer = folds.sample(settings.max_rows), adapters.job.tokenizer
    judged = list(judge_folds(adapters, folds, sample))
    word_models = {
        source: WordModel(sample.filter(pc.field("source") == source), tokenizer, settings.seed)
        for source in sample["source"].unique().to_pylist()
    }
    rows = sum(len(fold.evidence) for fold in judged)
    worst = _worst(folds, judged, word_models, settings.top or min(max(rows // _ROWS_FOR_EACH, _FEWEST), _MOST))
    answers, conflicts = _answers(worst, adapters, judged), dict(_conflicts(worst, folds))
    identities = identities_of(store, manifest, [each.place for each in worst])
    describe = _Describer(tokenizer, manifest.tokenizer.stop_ids, empty_prompt(examples_of(sample)).tolist())
    return [describe(each, answers[n], conflicts.get(n), identities[n]) for n, each in enumerate(worst)]


def _check_untrained(adapters: Adapters, folds: Folds) -> None:
    """A model has learnt the wrong answers that it was trained on, and would find them the least suspect."""
    base = adapters.job.base
    trained = read_trained_rows(
        base, folds.store, lambda note: progress.report(progress.Event("adapter", message=note))
    )
    for part in folds.parts() if len(trained) else ():
        if np.isin(hash_rows(examples_of(part.table)), trained).any():
            raise SftError(
                f"{base.name} was trained on rows of this dataset, and so cannot judge them. "
                "Name the model that it was tuned from."
            )


def _worst(folds: Folds, judged: list[JudgedFold], word_models: dict[str, WordModel], top: int) -> list[_Candidate]:
    """Of a record's rows and copies, only the worst counts.

    One line can hold several records: of other groups, or the pairs of a ranked list, which are a row each.
    """
    unread, found = [fold.evidence for fold in judged], dict[tuple[str, str | int], _Candidate]()
    are_pairs = folds.manifest.kind == "pairs"
    for part in folds.parts():
        evidence = np.zeros((len(part.fold), len(Suspicion._fields)), np.float32)
        for fold, count in enumerate(np.bincount(part.fold).tolist()):
            evidence[part.fold == fold], unread[fold] = unread[fold][:count], unread[fold][count:]
        words = word_models.get(part.table["source"][0].as_py())
        scores, opinions = evidence[:, 0].astype(float), words.opinions(part.table) if words else {}
        for row, opinion in opinions.items():
            scores[row] = (scores[row] + opinion.lead) / 2
        for row in np.argsort(-scores, kind="stable").tolist():
            least = min(found, key=lambda key: found[key].score) if len(found) == top else None
            if least and scores[row] <= found[least].score:
                break
            new = _candidate(part, row, float(scores[row]), Suspicion.of(evidence[row]), opinions.get(row))
            record = new.place.origin, new.place.ids_hash if are_pairs else new.question.row["group"]
            if least and record not in found:
                del found[least]
            if record not in found or found[record].score < new.score:
                found[record] = new
    return sorted(found.values(), key=lambda each: -each.score)


def _candidate(part: FoldedBlock, row: int, score: float, evidence: Suspicion, opinion: Opinion | None) -> _Candidate:
    table = part.table.slice(row, 1)
    examples, (texts,) = examples_of(table), table.select(["source", "origin", "group"]).to_pylist()
    place = PlacedRow(texts["origin"], int(hash_ids(examples)[0]))
    _, start, length = np.column_stack(Turns.of(examples))[evidence.turn].tolist()
    ids = examples["input_ids"].tolist()
    if start == 1:  # Plain text has no prompt, so what precedes the surprise stands for one.
        start, length = start + evidence.token, OPENING
        evidence = evidence._replace(token=0)
    question = Question(ids[:start], ids[start : start + length], texts, images_before(examples, start))
    return _Candidate(score, evidence, opinion, question, place, part.split, part.fold[row])


def _answers(worst: list[_Candidate], adapters: Adapters, judged: list[JudgedFold]) -> dict[int, Answer]:
    """Each by the adapter that has not seen it."""
    job, answers = adapters.job, dict[int, Answer]()
    model = LocalModel(adapters.module, job.base.name, job.data.manifest, job.tokenizer)
    progress.report(progress.Event("generate", total=len(worst)))
    for fold in sorted({each.fold for each in worst}):
        adapters.use(judged[fold].adapter)
        asked = {number: each.question for number, each in enumerate(worst) if each.fold == fold}
        rooms = [min(len(question.answer) + OPENING, _MOST_NEW_TOKENS) for question in asked.values()]
        answers.update(zip(asked, model.answer(list(asked.values()), rooms), strict=True))
    return answers


def _conflicts(worst: list[_Candidate], folds: Folds) -> Iterator[tuple[int, str]]:
    """For those with a short answer: the origin of a row that answers the same prompt otherwise."""
    asked: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, each in enumerate(worst):
        if len(each.question.answer) <= OPENING:
            asked[tuple(each.question.prompt)].append(number)
    groups = [each.question.row["group"] for each in worst]
    for part in folds.parts():
        table = part.table.filter(np.isin(part.table["group"].to_pylist(), groups))
        examples = examples_of(table)
        for row, start, length in np.column_stack(Turns.of(examples)).tolist():
            ids = examples.row(row)["input_ids"].tolist()
            for number in asked.get(tuple(ids[:start]), ()):
                question = worst[number].question
                has_same_images = question.images == images_before(examples.take([row]), start)
                if has_same_images and ids[start : start + length] != question.answer:
                    yield number, table["origin"][row].as_py()


class _Describer(NamedTuple):
    tokenizer: Any
    stop_ids: list[int]
    empty_prompt: list[int]

    def __call__(self, candidate: _Candidate, answer: Answer, conflict: str | None, identity: str) -> Suspect:
        question, evidence, opinion = candidate.question, candidate.evidence, candidate.opinion
        reasons = [evidence.reason(question.answer, self.tokenizer)] if evidence.score > 0 else []
        if opinion and opinion.lead > 0:
            reasons.append(f'Prompts with like words have the answer "{self._answer(opinion.label)}".')
        if conflict:
            reasons.append(f"The same prompt has another answer at {conflict}.")
        return Suspect(
            origin=candidate.place.origin,
            score=round(candidate.score, 3),
            reason=masked(" ".join(reasons) or "Little speaks against it."),
            prompt=masked(self._prompt(question.prompt))[-_PROMPT_CHARACTERS:],
            reference=masked(self._answer(question.answer)),
            answer=masked(answer.text) + ("" if answer.stopped else "…"),
            source=question.row["source"],
            split=candidate.split,
            content=identity,
        )

    def _answer(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids[:-1] if ids[-1] in self.stop_ids else ids)).strip()

    def _prompt(self, ids: list[int]) -> str:
        """Without the lines that all prompts have, unless it has no others."""
        own, common = (self.tokenizer.decode(each, skip_special_tokens=True) for each in (ids, self.empty_prompt))
        shared = set(filter(None, common.split("\n")))
        return "\n".join(line for line in own.split("\n") if line not in shared).strip() or str(own).strip()
