"""Decides what is kept of one document."""

from itertools import groupby

from sft_core.errors import RecordError
from sft_core.stages.parallel.learning import numbered
from sft_core.stages.parallel.lexicon import Lines
from sft_core.stages.parallel.paths import Step, best_path, diagonal_score, is_translation
from sft_core.stages.parallel.scores import Model

_SHIFT_NATS, _BESIDE = 2, 3


def align(src: list[str], trg: list[str], model: Model) -> list[Step]:
    """Steps that cover all lines. Raises RecordError."""
    left, right = numbered(src, trg, model)
    path = best_path(left, right, model)
    if not is_translation(path):
        raise RecordError("not_a_translation", "its two sides do not translate each other. Check what was paired.")
    return _trusting_the_diagonal(path, left, right, model) if len(src) == len(trg) else path


def _trusting_the_diagonal(path: list[Step], src: Lines, trg: Lines, model: Model) -> list[Step]:
    """With equal counts, line n translates line n, but for where another path is far likelier, and beside that."""
    steps, shifted = [], set[int]()
    for is_diagonal, run in groupby(path, key=lambda step: step.is_one_to_one and step.src == step.trg):
        found = list(run)
        lines = range(found[0].src.start, found[-1].src.stop)
        if is_diagonal:
            steps += found
        elif sum(step.score for step in found) > diagonal_score(src, trg, lines, model) + _SHIFT_NATS:
            steps += found
            shifted.update(range(lines.start - _BESIDE, lines.stop + _BESIDE))
        else:
            steps += [Step(range(n, n + 1), range(n, n + 1), 0, 0, 0) for n in lines]
    return [step if step.src.start in shifted else step._replace(probability=1) for step in steps]
