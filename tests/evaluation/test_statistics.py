import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.evaluation.likelihood import LOSS
from sft_core.evaluation.metric import Metric
from sft_core.evaluation.statistics import Tallied, compare, interval, score

RATE = Metric("rate", lambda _: None)
TRIALS = 1000


def tallied(groups, totals, counts=None):
    rows = zip(groups, totals, [1] * len(totals) if counts is None else counts, strict=True)
    return [Tallied(str(group), {"total": float(total), "count": float(count)}) for group, total, count in rows]


def two_models(random, metric, groups, gain=0.0):
    """Groups have 1 to 9 rows. Each is hard or easy for both models, and also for each in a way of its own."""
    group_of = np.repeat(np.arange(groups), random.integers(1, 10, groups))
    shared, rows = random.normal(size=groups)[group_of], len(group_of)
    lengths = np.ceil(random.lognormal(3, 0.8, rows))
    sides = []
    for shift in (gain, 0):
        skill = shared + random.normal(size=groups)[group_of] + random.normal(size=rows) + shift
        is_loss = metric is LOSS
        sides.append(tallied(group_of, lengths * (2 - skill / 8), lengths) if is_loss else tallied(group_of, skill > 0))
    return sides


@pytest.mark.parametrize("metric", [LOSS, RATE], ids=["loss", "rate"])
@pytest.mark.parametrize("groups", [20, 60])
def test_equal_models_are_called_different_about_once_in_twenty(metric, groups, record_property):
    random = np.random.default_rng(0)
    verdicts = [compare(metric, *two_models(random, metric, groups)).verdict for _ in range(TRIALS)]
    different = TRIALS - verdicts.count("unclear")
    record_property("called_different", different)
    assert 30 <= different <= 70


def test_taking_those_rows_for_independent_would_call_many_more_different():
    random = np.random.default_rng(0)
    trials = (two_models(random, LOSS, 20) for _ in range(200))
    ungrouped = ([[Tallied(str(n), each.tally) for n, each in enumerate(side)] for side in sides] for sides in trials)
    assert sum(compare(LOSS, *sides).verdict != "unclear" for sides in ungrouped) > 30


def test_the_detectable_difference_is_found_about_four_times_in_five():
    random = np.random.default_rng(1)
    detectable = np.mean([compare(LOSS, *two_models(random, LOSS, 40)).detectable for _ in range(50)])
    verdicts = [compare(LOSS, *two_models(random, LOSS, 40, gain=8 * detectable)).verdict for _ in range(300)]
    assert 0.72 < verdicts.count("better") / 300 < 0.88
    assert "worse" not in verdicts


def test_independent_rows_get_the_paired_t_interval_of_students_sleep_data():
    """The figures are those of R's t.test(extra ~ group, sleep, paired = TRUE)."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = compare(RATE, tallied(range(10), first), tallied(range(10), second))
    assert (found.difference, found.low, found.high) == pytest.approx((-1.58, -2.4598858, -0.7001142))
    assert (found.verdict, found.groups) == ("worse", 10)
    assert compare(LOSS, tallied(range(10), first), tallied(range(10), second)).verdict == "better"


@pytest.mark.parametrize(("right", "count", "expected"), [(81, 263, (0.2553, 0.3662)), (0, 200, (0, 0.0188))])
def test_a_rate_gets_wilsons_interval(right, count, expected):
    """The first is Newcombe's (1998) example. Student's t makes ours a little wider."""
    assert interval(RATE, tallied(range(count), np.arange(count) < right)) == pytest.approx(expected, abs=5e-4)


def test_a_score_that_is_at_its_limit_in_every_group_still_has_an_interval():
    percent = Metric("percent", lambda _: None, limits=(0, 100))
    assert interval(percent, tallied(range(200), [100] * 200)) == pytest.approx((98.1, 100), abs=0.05)


def test_copies_of_each_row_in_its_group_narrow_no_interval():
    right = np.arange(40) % 3 == 0
    alone, copied = (interval(RATE, tallied(np.tile(range(40), n), np.tile(right, n))) for n in (1, 5))
    assert copied == pytest.approx(alone)


def test_a_few_answers_that_differ_give_no_verdict_and_none_that_differ_prove_little():
    base = tallied(range(100), np.arange(100) < 50)
    verdicts = [compare(RATE, tallied(range(100), np.arange(100) < 50 + more), base).verdict for more in (0, 4, 8)]
    assert verdicts == ["unclear", "unclear", "better"]
    assert compare(RATE, base, base).detectable > 0.05


def test_a_bounded_score_that_differs_alike_in_every_group_proves_no_more_than_a_rate():
    percent = Metric("percent", lambda _: None, limits=(0, 100))
    for rows, theirs in ((20, 1), (2, 0)):
        rate = compare(RATE, tallied(range(rows), [1] * rows), tallied(range(rows), [theirs] * rows))
        found = compare(percent, tallied(range(rows), [100] * rows), tallied(range(rows), [100 * theirs] * rows))
        assert found.verdict == rate.verdict == "unclear"
        assert (found.low, found.detectable) == pytest.approx((100 * rate.low, 100 * rate.detectable))
    assert (rate.low, rate.high, rate.detectable) == (-1, 1, 1)


def test_one_group_has_a_score_and_no_interval():
    ours, theirs = tallied("aa", [1, 1]), tallied("aa", [0, 0])
    assert (score(RATE, ours), interval(RATE, ours)) == (1, None)
    found = compare(RATE, ours, theirs)
    assert (found.difference, found.low, found.verdict) == (1, None, "unclear")


def test_a_difference_of_rounding_is_none():
    losses = np.linspace(1, 2, 50)
    assert compare(LOSS, tallied(range(50), losses * (1 + 1e-7)), tallied(range(50), losses)).verdict == "unclear"


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(0, 50), st.floats(0, 50), st.integers(1, 30)), min_size=1))
def test_a_loss_is_a_ratio_of_sums_and_a_comparison_is_the_mirror_of_its_reverse(rows):
    groups, ours, theirs, counts = zip(*rows, strict=True)
    first, second = tallied(groups, ours, counts), tallied(groups, theirs, counts)
    forward, backward = compare(LOSS, first, second), compare(LOSS, second, first)
    assert forward.score == pytest.approx(math.fsum(ours) / sum(counts))
    assert forward.difference == -backward.difference
    assert {forward.verdict, backward.verdict} in ({"unclear"}, {"better", "worse"})
    if forward.groups > 1:
        assert forward.low <= forward.difference <= forward.high
        low, high = interval(LOSS, first)
        assert 0 <= low <= forward.score <= high
