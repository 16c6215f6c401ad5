"""Starts scoring: in this process, or as `nproc` processes under torchrun, which each run this module."""

import os
import sys
from typing import Any

from sft_core.config.scoring import Scoring
from sft_core.config.settings import validate
from sft_core.data.results import ScoreResult
from sft_core.train.launch import check_installed
from sft_core.train.torchrun import needs_torchrun, run_rank, under_torchrun


def score_dataset(
    dataset: str | os.PathLike[str], model: str | os.PathLike[str], *, version: str | None = None, **settings: Any
) -> ScoreResult:
    """Store a model's scores of a version's rows, as `sft score --direct` does. Each of its options is a keyword."""
    return score(os.fspath(dataset), version, validate(Scoring, settings | {"model": model}, "Bad settings"))


def score(url: str, version: str | None, settings: Scoring) -> ScoreResult:
    check_installed()
    if needs_torchrun(settings):
        return ScoreResult(**under_torchrun(__name__, url, version, settings))
    from sft_core.scoring.run import score_version
    from sft_core.train.distributed import joining_ranks

    with joining_ranks() as ranks:
        return score_version(url, version, settings, ranks)


if __name__ == "__main__":
    sys.exit(run_rank(score, Scoring, *sys.argv[1:]))
