"""Which model a run makes current."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest

from sft_core import SftError
from sft_core.errors import DamagedError, TransientError
from sft_core.promotion.decide import check_replaceable
from sft_core.store.storage import Store
from tests.promotion.deployment import BASE, Killed
from tests.support import sft


def test_a_model_is_judged_on_the_current_ones_version_and_promoted_unless_it_is_worse(anywhere):
    first, spoiled, level = (anywhere.night(number, loss) for number, loss in enumerate([3, 4, 3.05]))
    assert [(d.promoted, d.comparison.verdict) for d in (first, spoiled, level)] == [
        (True, "better"),
        (False, "worse"),
        (True, "unclear"),
    ]
    model = anywhere.out.url(first.version)
    assert [(each["against"], each["version"], each["generations"]) for each in anywhere.compared] == [
        (BASE, first.version, 0),
        *[(model, first.version, 0)] * 2,
    ]
    assert (anywhere.current["model"], anywhere.current["reason"]) == (anywhere.out.url(level.version), level.reason)
    assert f"sft rollback {anywhere.out.root} {spoiled.version}" in spoiled.reason


def test_a_refusal_leaves_current_json_as_it_was(site):
    site.night(0, 3)
    before = site.out.read("current.json")
    site.night(1, 4)
    assert site.out.read("current.json") == before


def test_when_the_first_model_is_refused_the_base_is_current_and_its_version_judges_no_other(site):
    assert not site.night(0, 6, revision="v1").promoted
    assert (site.current["model"], site.current["revision"], site.current["version"]) == (BASE, "v1", None)
    assert site.tagged == []
    second = site.night(1, 3, revision="v1")
    assert (second.promoted, site.current["revision"]) == (True, None)
    assert (site.compared[-1]["version"], site.compared[-1]["against_revision"]) == (second.version, "v1")


@pytest.mark.parametrize(
    ("groups", "promoted", "said"), [(20, True, "on 20 val"), (19, False, "needs 20"), (0, False, "scores no val")]
)
def test_a_better_model_needs_twenty_groups(site, groups, promoted, said):
    site.groups = groups
    decision = site.night(0, 1)
    assert (decision.promoted, site.current["version"] is not None) == (promoted, promoted)
    assert said in decision.reason


def test_a_loss_that_is_no_number_is_not_promoted(site):
    assert "Its loss is nan" in site.night(0, float("nan")).reason
    assert site.current["model"] == BASE


def test_a_metric_of_answers_has_them_generated(site):
    assert "by same:" in site.night(0, 1, promote_on="tools.py:same").reason
    assert site.compared[0]["generations"] >= 100


def test_unclear_losses_in_a_row_are_added_up(site):
    drifts = [site.night(number, loss).drift for number, loss in enumerate([3, 3.08, 3.16, 2, 2.05])]
    assert drifts == pytest.approx([0, 0.08, 0.16, 0, 0.05])


@pytest.mark.parametrize("loss", [2, 4])
def test_a_repeat_judges_nothing(anywhere, loss):
    first, second = anywhere.night(0, 3), anywhere.night(1, loss)
    for decision in (second, first):
        assert anywhere.run(decision.version) == decision.model_copy(update={"announced": True})
    assert len(anywhere.compared) == 2


def fail(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize("error", [SftError("Its tokenizer differs."), RuntimeError("out of memory")])
def test_a_model_that_cannot_be_compared_is_not_promoted_until_a_repeat_can(site, error):
    first = site.night(0, 3)
    site.while_comparing = [fail(error)] * 2
    refused = site.night(1, 2, model="some/other")
    assert (site.current["version"], refused.promoted) == (first.version, False)
    assert str(error) in refused.reason
    assert site.run(refused.version).announced, "the same refusal is no news"
    assert site.run(refused.version).promoted


def test_an_outage_decides_nothing(site):
    site.while_comparing = [fail(TransientError("S3 is down."))]
    with pytest.raises(TransientError):
        site.night(0, 3)
    assert [name for name in site.out.list("") if name.endswith(("current.json", "promotion.json"))] == []


def test_a_refused_model_is_judged_again_under_a_new_metric_or_with_new_weights(site):
    version = site.night(0, 6).version
    assert site.run(version, promote_on="chrf").metric == "chrf"
    assert site.run(version, 3, promote_on="chrf").promoted


def test_the_current_model_is_never_trained_further(site):
    current, refused = site.night(0, 3), site.night(1, 4)
    check_replaceable(site.out, refused.version)
    with pytest.raises(SftError, match="would replace what is being served"):
        check_replaceable(site.out, current.version)


def test_a_model_of_an_older_version_displaces_none(anywhere):
    older, newer = anywhere.publish(0), anywhere.publish(1)
    anywhere.run(newer, 3)
    assert f"not published after {newer}" in anywhere.run(older, 1).reason
    assert (anywhere.current["version"], len(anywhere.compared)) == (newer, 1)


def test_an_older_version_is_promoted_if_the_newer_was_refused(site):
    older, newer = site.publish(0), site.publish(1)
    assert [site.run(newer, 6).promoted, site.run(older, 3).promoted] == [False, True]


def test_a_version_that_the_dataset_rolled_back_is_not_promoted(site):
    first, second = site.night(0, 3).version, site.publish(1)
    sft("rollback", site.dataset.root, first)
    assert "rolled back in the dataset" in site.run(second, 1).reason


def test_a_version_that_is_published_again_is_judged_again(site):
    first, second = site.night(0, 3), site.night(1, 3.05)
    again = site.run(site.publish(0))
    assert (again.promoted, again.announced, site.current["version"]) == (True, False, first.version)
    assert site.compared[-1]["version"] == second.version


def test_a_version_that_is_gone_is_not_promoted(site):
    version = site.train(site.publish(0), 3)
    site.publish(1)
    sft("gc", site.dataset.root, "--keep", 1)
    assert "no longer in the dataset" in site.run(version).reason


def test_under_a_new_dataset_the_old_one_still_judges_and_its_late_runs_displace_nothing(deploy, tmp_path):
    old = deploy(tmp_path)
    first, late = old.night(0, 3).version, old.publish(1)
    new = deploy(tmp_path, dataset="new")
    second = new.night(2, 2).version
    assert (new.compared[0]["url"], new.compared[0]["version"]) == (old.dataset.root, first)
    assert (old.tagged, new.tagged) == ([], [second])
    assert not old.run(late, 1).promoted


def test_a_dataset_and_models_that_have_moved_go_on(deploy, tmp_path):
    first = deploy(tmp_path / "old").night(0, 3).version
    shutil.move(tmp_path / "old", tmp_path / "new")
    site = deploy(tmp_path / "new")
    assert site.night(1, 2).promoted
    assert (site.compared[0]["url"], site.compared[0]["against"]) == (site.dataset.root, site.out.url(first))


def test_only_the_base_gets_the_recipes_overrides(site):
    for number in range(2):
        site.night(number, 3, config_overrides={"max_position_embeddings": 9})
    assert [each["config_overrides"] for each in site.compared] == [{"max_position_embeddings": 9}, {}]


def test_models_of_a_release_that_judged_none_give_the_first_current_one(site):
    _, last = (site.train(site.publish(number), 3) for number in range(2))
    assert not site.night(2, 4).promoted, "it beats the base, but not last night's model"
    assert (site.current["version"], len(site.compared)) == (last, 2)


@pytest.mark.parametrize("next_is_a_repeat", [True, False])
def test_a_kill_at_any_write_leaves_a_whole_current_json_and_the_next_run_completes_it(
    deploy, tmp_path, monkeypatch, next_is_a_repeat
):
    for writes in itertools.count():
        site = deploy(tmp_path / str(writes))
        first, second = site.night(0, 3).version, site.train(site.publish(1), 2)
        left, write = itertools.count(writes, -1), Store.write
        with monkeypatch.context() as patch:
            patch.setattr(
                Store, "write", lambda *a, left=left, write=write: write(*a) if next(left) else fail(Killed)()
            )
            try:
                site.run(second)
                break
            except Killed:
                pass
        assert site.current["version"] in (first, second)
        assert site.current["version"] in site.tagged
        site.run(second) if next_is_a_repeat else site.night(2, 9)
        assert (site.current["version"], site.tagged) == (second, [second])
        assert json.loads(site.out.read(f"{second}/promotion.json"))["promoted"]
    assert writes > 5


def test_a_damaged_current_json_stops_a_run_and_a_rollback_repairs_it(site):
    version = site.night(0, 3).version
    site.out.write("current.json", site.out.read("current.json").replace(b"better", b"bitter"))
    with pytest.raises(DamagedError, match="sft rollback"):
        site.night(1, 2)
    sft("gc", site.out.root, "--keep", 1, status=2)
    sft("rollback", site.out.root, version)
    assert site.night(2, 2).promoted


def test_a_damaged_decision_is_made_again(site):
    version = site.night(0, 6).version
    site.out.write(f"{version}/promotion.json", b'{"format":1,"promoted":true}')
    assert (site.run(version).promoted, len(site.compared)) == (False, 2)


@pytest.mark.slow
def test_the_flows_import_without_the_train_extra():
    code = "import sys; sys.modules |= dict.fromkeys(['torch', 'mpmath', 'sacrebleu']); import sft_core.flows"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("settings", "metric"), [({}, "margin"), ({"objective": "sft"}, "loss")])
def test_a_model_that_learnt_preferences_is_judged_by_its_margin(site, build, settings, metric):
    site.built = [Store(build([{"prompt": "A fruit?", "chosen": "Pear.", "rejected": "Slate."}], kind="pairs").url)]
    assert site.night(0, 4.0, **settings).metric == metric
    assert site.compared[0]["generations"] == 0
