"""The metrics that suit any answer: whether it stopped, and how close its text is to the reference."""

import json
from collections import Counter
from collections.abc import Mapping

import numpy as np

from sft_core.evaluation.answers import Answer
from sft_core.evaluation.metric import Case, Floats, Metric, Tally

_ORDERS = range(1, 7)
_BETA = 2


def scored_text(answer: Answer) -> str:
    """An answer without its reasoning. Each call is a line of JSON, so no template's markup earns a score."""
    calls = [json.dumps(call._asdict(), ensure_ascii=False, sort_keys=True) for call in answer.calls]
    return "\n".join(filter(None, [answer.content, *calls]))


def right_or_wrong(case: Case, matches: bool) -> Tally:
    """An answer that was cut off is wrong, since what it went on to say is unknown."""
    return {"total": float(matches and case.generated.stopped), "count": 1}


def _ngram_counts(case: Case) -> Tally:
    """chrF's statistics, as sacrebleu has them by default: 1 to 6 characters, without white space."""
    generated, reference = ("".join(scored_text(answer).split()) for answer in (case.generated, case.reference))
    tally = {}
    for order in _ORDERS:
        found, wanted = _ngrams(generated, order), _ngrams(reference, order)
        tally[f"generated {order}"] = found.total() if wanted else 0
        tally[f"reference {order}"] = wanted.total()
        tally[f"matched {order}"] = (found & wanted).total()
    return tally


def _ngrams(text: str, order: int) -> Counter[str]:
    return Counter(text[start : start + order] for start in range(len(text) - order + 1))


def _chrf(sums: Mapping[str, Floats]) -> Floats:
    """The F-score of the mean precision and the mean recall, over the orders that both sides have."""
    generated, reference, matched = (
        np.array([sums[f"{side} {order}"] for order in _ORDERS]) for side in ("generated", "reference", "matched")
    )
    orders = ((generated > 0) & (reference > 0)).sum(axis=0)
    precision = ratio(ratio(matched, generated).sum(axis=0), orders)
    recall = ratio(ratio(matched, reference).sum(axis=0), orders)
    return 100 * ratio((1 + _BETA**2) * precision * recall, _BETA**2 * precision + recall)


def ratio(part: Floats, whole: Floats) -> Floats:
    """0 where the whole is."""
    return np.where(whole > 0, part, 0) / np.where(whole > 0, whole, 1)


def _exact_match(case: Case) -> Tally:
    return right_or_wrong(case, scored_text(case.generated) == scored_text(case.reference))


STOP_RATE = Metric("stop_rate", lambda case: right_or_wrong(case, True))
EXACT_MATCH = Metric("exact_match", _exact_match)
CHRF = Metric("chrf", _ngram_counts, _chrf, limits=(0, 100))
