"""The `label` and `label_f1` metrics, for references that come from a small set."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sft_core.evaluation.metric import Case, Floats, Metric, Tally
from sft_core.evaluation.metrics.numbers import states_a_number
from sft_core.evaluation.metrics.structured import is_json
from sft_core.evaluation.metrics.text import ratio, right_or_wrong

_MOST_LABELS, _MOST_NUMBERS = 500, 12
_MOST_WORDS, _MOST_CHARACTERS = 8, 80
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"
"""Of a script that has spaces between its words."""
_JOINED_BEFORE = re.compile(rf"(?<={_LETTER})|(?<={_LETTER}[-./'’])|(?<=-)\d")
_JOINED_AFTER = re.compile(rf"[-./'’]?{_LETTER}|[+#]")
_NEGATION = re.compile(r"(?:\bnot|n['’]t|\bnever|\bneither|\bnor)(?: an?| very| really)? [\"'*`]{0,2}\Z|[不非]是?\Z")
_ARTICLE = re.compile(r"\ba(?= \w)|(?:^|(?<=[.!?] ))A(?= (?!is |or |and )[a-z])")
"""It is not the choice A."""
_BRACKETED = re.compile(r"\A\((\w++)\)\Z")
_IDENTIFIER = re.compile(r"[^\W_]++(?:_[^\W_]++)++")


def label_set(references: Sequence[str]) -> list[str]:
    """The labels, if these references are drawn from a small set. Otherwise nothing."""
    short = [text for text in references if _could_be_label(text)]
    counts = Counter(map(_key, short))
    most = _MOST_NUMBERS if all(map(states_a_number, counts)) else _MOST_LABELS
    if len(short) < 0.9 * len(references) or not 2 <= len(counts) <= most:
        return []
    # The share of those seen once estimates the chance that one more would be new (Good-Turing).
    repeats = sum(count == 1 for count in counts.values()) <= 2 / 3 * len(short)
    are_identifiers = 2 * sum(bool(_IDENTIFIER.fullmatch(text)) for text in short) > len(short)
    return short if repeats or are_identifiers else []


def label_metrics(labels: Iterable[str]) -> list[Metric]:
    keys = frozenset(map(_key, labels))

    def accuracy(case: Case) -> Tally | None:
        wanted = _key(case.reference.content)
        if case.reference.calls or wanted not in keys:
            return None
        return right_or_wrong(case, _named_label(case.generated.content, keys) == wanted)

    def by_label(case: Case) -> Tally | None:
        if (right := accuracy(case)) is None:
            return None
        wanted, given = _key(case.reference.content), _named_label(case.generated.content, keys)
        tally = Counter({f"seen {wanted}": 1, f"right {wanted}": int(right["total"])})
        if given is not None and case.generated.stopped:
            tally[f"seen {given}"] += 1
        return tally

    return [Metric("label", accuracy), Metric("label_f1", by_label, _macro_f1, limits=(0, 1))]


def _macro_f1(sums: Mapping[str, Floats]) -> Floats:
    """The mean over the labels that were wanted or given. F1 is twice the right answers, over the count of both."""
    labels = [key.removeprefix("seen ") for key in sums if key.startswith("seen ")]
    seen = np.array([sums[f"seen {label}"] for label in labels])
    right = np.array([sums.get(f"right {label}", np.zeros_like(seen[0])) for label in labels])
    return ratio(ratio(2 * right, seen).sum(axis=0), (seen > 0).sum(axis=0))


def _could_be_label(text: str) -> bool:
    is_short = len(text) <= _MOST_CHARACTERS and len(text.split()) <= _MOST_WORDS
    return is_short and "\n" not in text and not is_json(text)


def _key(label: str) -> str:
    """What stays of a label, whatever its case, quotes and brackets, and with spaces for underscores."""
    plain = " ".join(label.casefold().replace("_", " ").split())
    return _BRACKETED.sub(r"\1", plain.lstrip("\"'*`").rstrip("\"'*`.!?。")) or label


def _named_label(answer: str, keys: frozenset[str]) -> str | None:
    """The label that an answer is, or the only one that it names. One inside a longer label is not named."""
    if _key(answer) in keys:
        return _key(answer)
    text = " ".join(answer.split())
    without_articles = _ARTICLE.sub(" ", text).casefold()
    text, named, covered = text.casefold(), set(), 0
    mentions = [(start, key) for key in keys for start in _mentions(key, without_articles if key == "a" else text)]
    for start, key in sorted(mentions, key=lambda mention: (mention[0], -len(mention[1]))):
        if start + len(key) > covered and not _NEGATION.search(text[max(0, start - 20) : start]):
            named.add(key)
        covered = max(covered, start + len(key))
    return named.pop() if len(named) == 1 else None


def _mentions(key: str, text: str) -> Iterator[int]:
    """Where the label stands as words of its own, and not as a part of a word or of another identifier."""
    spaced, start = text.replace("_", " "), -1
    while (start := spaced.find(key, start + 1)) >= 0:
        is_joined = _JOINED_BEFORE.match(text, start) or _JOINED_AFTER.match(text, start + len(key))
        if not (is_joined and re.search(_LETTER, key)):
            yield start
