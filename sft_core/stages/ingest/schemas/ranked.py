"""Lists of ranked answers to one prompt, such as Gemini's scored completions.

Each becomes objects with `chosen` and `rejected`, which the schema of preferences then reads.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from sft_core.config.fields import ALIASES, ALIASES_IN_MESSAGE
from sft_core.data.examples import Kind
from sft_core.data.records import EQUAL_ANSWERS
from sft_core.errors import RecordError
from sft_core.stages.ingest.paths import rows_of_columns
from sft_core.stages.ingest.schemas.messages import is_message
from sft_core.stages.ingest.schemas.unused import Keys, UnusedFields, is_bookkeeping, may_be_called, words_of
from sft_core.stages.ingest.values import plain_name, structure_in

_SCORES = ("score", "overall_score", "rating", "reward", "pm_score", "votes", "upvotes")
_RANKS = ("rank", "ranking")
_TEXTS = ("completion", "response", "answer", "output", "generation", *ALIASES_IN_MESSAGE["content"], "messages")
_PREFERS = frozenset(("best", "better", "preferred", "preference", "choice", "ranking", "rankings", "order", "sort"))


class Ranking(NamedTuple):
    key: str
    answers: list[Any]
    scores: list[float | None] | None
    """The higher the better. None for a bare list, and for an answer that was not judged."""
    rest: dict[str, Any]
    """The object's other fields."""
    notes: dict[str, Any]
    """Those of its answers, such as the model that wrote each."""


@lru_cache(maxsize=256)
def list_key(keys: tuple[str, ...]) -> str | None:
    """The key that may hold such a list, in an object that has no other answer."""
    by_name = {plain_name(key): key for key in keys}
    if not by_name.keys().isdisjoint((*ALIASES["chosen"], *ALIASES["rejected"])):
        return None
    return next((by_name[name] for name in (*ALIASES["completion"], *ALIASES["ranked"]) if name in by_name), None)


def ranking_in(value: dict[str, Any], is_ignored: Callable[[str], bool]) -> Ranking | None:
    key = list_key(tuple(name for name, item in value.items() if item is not None and not is_ignored(name)))
    items = structure_in(value[key]) if key else None
    items = rows_of_columns(items) if isinstance(items, dict) else items
    if key is None or not isinstance(items, list) or not items:
        return None
    if plain_name(key) in ALIASES["completion"] and not all(isinstance(item, str) for item in items):
        return None  # One answer, as messages or as data.
    answers, scores, notes = zip(*map(_taken_apart, items), strict=True)
    rest = {name: item for name, item in value.items() if name != key}
    ranking = Ranking(key, list(answers), None, rest, {name: item for note in notes for name, item in note.items()})
    if any(plain_name(name) in (*_SCORES, *_RANKS) for item in items if isinstance(item, dict) for name in item):
        return ranking._replace(scores=list(scores))
    for name, item in rest.items():
        listed = structure_in(item) if plain_name(name) in ALIASES["scores"] and not is_ignored(name) else None
        if isinstance(listed, list) and len(listed) == len(items):
            del rest[name]
            sign = -1 if plain_name(name).startswith("rank") else 1
            return ranking._replace(scores=[_score(number, sign) for number in listed])
    return ranking


def _taken_apart(item: Any) -> tuple[Any, float | None, dict[str, Any]]:
    """Its answer, its score and its other fields."""
    if not isinstance(item, dict):
        return item, None, {}
    keys = Keys(item)
    rank, score = keys.take(*_RANKS), keys.take(*_SCORES)
    score = _score(score, 1) if rank is None else _score(rank, -1)
    if is_message(item) and "role" in keys:
        return keys.unused(), score, {}
    return keys.take(*_TEXTS), score, keys.unused()


def _score(value: Any, sign: int) -> float | None:
    try:
        return sign * number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def other_judge(ranking: Ranking, is_used: Callable[[str], bool]) -> str | None:
    """For a bare list: a field that may rank its answers, so that their order need not."""
    fields = ranking.rest | {f"{ranking.key}.{name}": item for name, item in ranking.notes.items()}
    for path, item in fields.items():
        name, item = path.rpartition(".")[2], structure_in(item)
        is_named = may_be_called(name, "desirable", "chosen") or not _PREFERS.isdisjoint(words_of(name))
        values = item if isinstance(item, list) else [item] * (path not in ranking.rest)
        has_numbers = any(isinstance(number, int | float) for number in values) and not is_bookkeeping(name)
        if item is not None and (is_named or has_numbers) and not is_used(path):
            return path
    return None


def as_pairs(ranking: Ranking, kind: Kind, unused: UnusedFields) -> list[dict[str, Any]]:
    """The best answer against each worse one. Labels need the best and the worst, and plain SFT only the best."""
    scores = ranking.scores or [-place for place in range(len(ranking.answers))]
    judged = [(score, answer) for score, answer in zip(scores, ranking.answers, strict=True) if score is not None]
    judged.sort(key=lambda found: -found[0])
    if len(judged) < (1 if kind == "sft" else 2):
        detail = f'"{ranking.key}" has {len(judged)} answer(s) with a rank or score, which is too few. Add one.'
        raise RecordError("missing_field", detail)
    top, best = judged[0]
    worse = [answer for score, answer in judged if score < top]
    if len(judged) > 1 and not worse:
        raise RecordError(EQUAL_ANSWERS, f'no answer in "{ranking.key}" ranks above another.')
    for name, item in ranking.notes.items():
        unused.note(f"{ranking.key}.{name}", item)
    if kind == "sft":
        return [ranking.rest | {"chosen": best}]
    pairs = [ranking.rest | {"chosen": best, "rejected": other} for other in worse[-1 if kind == "labelled" else 0 :]]
    if len(pairs) + 1 < len(ranking.answers):
        unused.note(f"{ranking.key} (tied with the best, not judged, or neither good nor bad)", "")
    return pairs
