"""`sft rollback`, `sft models` and `sft gc` on a deployment's `out`, and what the dataset's `gc` spares for it."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import SftError
from sft_core.promotion.gc import collect_models
from sft_core.promotion.rollback import roll_back
from sft_core.promotion.tags import tag_version
from sft_core.store import versions
from sft_core.store.current import read_current, read_decision
from sft_core.store.lease import lease
from sft_core.store.manifest import list_versions
from sft_core.store.sealed import seal, unseal
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage
from tests.promotion.deployment import BASE, BASE_LOSS, CHECKPOINT, NOISE, Killed
from tests.support import ROOT, sft


def nights(site, *losses):
    return [site.night(number, loss).version for number, loss in enumerate(losses)]


def statuses(out):
    return [model["status"] for model in json.loads(sft("models", out, "--json").stdout)["models"]]


def test_a_rollback_holds_against_repeats_late_runs_and_the_same_rows_but_not_a_later_version(anywhere):
    first, second = nights(anywhere, 3, 2)
    late = anywhere.publish(2)
    said = sft("rollback", anywhere.out.root, first[:4]).stdout
    assert f"No run will promote {second} or {late}." in said
    anywhere.run(second)
    assert "holds this version back" in anywhere.run(late, 1).reason
    assert f"has the rows of {second}" in anywhere.night(5, 1).reason
    assert (anywhere.current["model"], anywhere.tagged) == (anywhere.out.url(first), [first])
    assert statuses(anywhere.out.root) == ["refused", "held", "held", "current"]
    assert anywhere.night(3, 2.5).promoted
    assert anywhere.compared[-1]["version"] == first


def test_a_hold_outlasts_gc_and_the_versions_return(site):
    first, _ = nights(site, 3, 2)
    roll_back(site.out, first)
    site.publish(2)
    for url in (site.out.root, site.dataset.root):
        sft("gc", url, "--keep", 1)
    assert [site.night(number, 1).promoted for number in (5, 1)] == [False, False]


def test_a_rollback_holds_also_after_the_dataset_was_rolled_back(site):
    first, second = nights(site, 3, 2)
    assert f"serving the model of {second}" in sft("rollback", site.dataset.root, first).stdout
    assert roll_back(site.out, "latest").held == [second]


def test_a_user_may_choose_a_refused_or_held_model_or_the_base(site):
    first, refused = nights(site, 3, 4)
    assert roll_back(site.out, refused).held == []
    assert not site.run(refused).promoted
    assert (site.current["version"], site.tagged) == (refused, [refused])
    assert sorted(roll_back(site.out, "base").held) == sorted([first, refused])
    assert (site.current["model"], site.current["version"], site.tagged) == (BASE, None, [])
    roll_back(site.out, first)
    assert statuses(site.out.root) == ["held", "current"]


def test_a_rollback_during_a_comparison_wins(anywhere):
    first, _ = nights(anywhere, 3, 2)
    anywhere.while_comparing = [lambda: roll_back(anywhere.out, first)]
    assert "holds this version back" in anywhere.night(2, 1).reason
    assert (anywhere.current["version"], anywhere.tagged) == (first, [first])


@pytest.mark.parametrize(("loss", "promoted"), [(3.5, True), (4.5, False)])
def test_a_choice_during_a_comparison_has_it_made_again(site, loss, promoted):
    _, refused = nights(site, 3, 4)
    site.while_comparing = [lambda: roll_back(site.out, refused)]
    decision = site.night(2, loss)
    assert (decision.promoted, decision.against) == (promoted, site.out.url(refused))


def test_a_model_whose_version_is_gone_can_be_served_with_a_warning_and_judges_none_until_it_is_back(site):
    first, _ = nights(site, 3, 2)
    sft("gc", site.dataset.root, "--keep", 1)
    assert "no longer in the dataset" in sft("rollback", site.out.root, first).stderr
    assert "is gone. Prepare it again" in site.night(2, 1).reason
    site.publish(0)
    assert site.night(3, 1).promoted


def test_a_rollback_needs_no_dataset(site):
    first, second = nights(site, 3, 2)
    shutil.rmtree(site.dataset.root)
    assert roll_back(site.out, first).held == [second]
    assert not Path(site.dataset.root).exists()


def test_a_rollback_refuses_a_model_that_is_unknown_unfinished_or_in_a_run(site):
    first, second, third = nights(site, 3, 2, 1)
    site.out.remove([f"{first}/training.json"])
    for name in (first, second[:3], "nothing"):
        assert "sft models" in sft("rollback", site.out.root, name, status=2).stderr
    with lease(site.out, "train", second):
        assert "Wait for it" in sft("rollback", site.out.root, second, status=2).stderr
    assert (site.current["version"], site.tagged) == (third, [third])


def test_a_current_json_of_the_users_own_is_never_overwritten(site):
    version = site.train(site.publish(0), 3)
    site.out.write("current.json", b'{"model": "mine"}')
    sft("rollback", site.out.root, version, status=2)
    with pytest.raises(SftError, match="Move it away"):
        site.run(version)
    assert site.current == {"model": "mine"}


def test_models_in_their_datasets_folder_go_by_current_json(deploy, tmp_path):
    site = deploy(tmp_path, out="data")
    first, second = nights(site, 3, 2)
    sft("rollback", site.out.url("current.json"), first)
    assert "Versions kept" in sft("gc", site.out.root, "--keep", 1).stdout
    assert (site.current["version"], list(list_versions(site.dataset))) == (first, [second, first])


def test_the_list_shows_each_model_and_a_folder_with_none_says_so(site):
    assert "no models" in sft("models", site.out.root, status=2).stderr
    first, second = nights(site, 3, 4)
    lines = sft("models", site.out.root).stdout.splitlines()
    assert lines[0].startswith(f"Current: {site.out.url(first)}. It is better than the base")
    assert [line.split()[0:3:2] for line in lines[1:]] == [[second, "refused"], [first, "current"]]


def test_the_datasets_gc_spares_the_version_of_each_deployments_current_model(deploy, tmp_path):
    one = deploy(tmp_path, out="one")
    first, *_ = nights(one, 3, 4, 4)
    other = deploy(tmp_path, out="other")
    second = other.night(1, 3).version
    third = other.publish(3)
    assert set(collect_garbage(one.dataset, 1).kept) == {first, second, third}
    other.run(third, 2)
    assert set(collect_garbage(one.dataset, 1).kept) == {first, third}


def test_the_datasets_gc_during_a_comparison_spares_both_versions(anywhere):
    first, second = anywhere.night(0, 3).version, anywhere.publish(1)
    anywhere.publish(2)
    anywhere.while_comparing = [lambda: collect_garbage(anywhere.dataset, 1)]
    assert anywhere.run(second, 2).promoted
    assert {first, second} < set(list_versions(anywhere.dataset))


def test_a_read_only_dataset_stops_no_promotion_and_the_warning_has_the_command(site, monkeypatch):
    version, write = site.publish(0), Store.write

    def write_outside_the_dataset(store, name, data):
        if store.root == site.dataset.root:
            raise SftError("Access denied.")
        write(store, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", write_outside_the_dataset)
        assert site.run(version, 3).promoted
        warning = tag_version(site.out, version, [site.dataset.root])
    sft(*warning.split("`")[3].split()[1:])
    assert site.tagged == [version]
    second = site.night(1, 2).version
    assert site.tagged == [second]


def test_gc_keeps_the_current_model_and_then_those_to_roll_back_to(anywhere):
    first, second, third, *refused = nights(anywhere, 3, 2, 1, 9, 9)
    before = anywhere.out.list("")
    listed = sft("gc", anywhere.out.root, "--keep", 2, "--dry-run").stdout.splitlines()[:-1]
    assert anywhere.out.list("") == before
    assert f"Models kept: {third}, {second}." in sft("gc", anywhere.out.root, "--keep", 2).stdout
    assert sorted(listed) == sorted(map(anywhere.out.url, before.keys() - anywhere.out.list("").keys()))
    assert not {first, *refused} & set(anywhere.out.names(of_folders=True))


def test_gc_removes_no_file_of_the_users(site):
    old, _ = nights(site, 3, 2)
    theirs = [f"{old}/{name}" for name in ("model-q4.gguf", "notes.md", "README.md", "onnx/config.json")]
    theirs += ["0123456789abcdef/config.json", "mine/training.json", "fedcba9876543210/training.json", "leases/a"]
    for name in theirs:
        site.out.write(name, b"{}")
    collect_models(site.out, 1)
    assert {name for name in site.out.list("") if name.startswith(old) or name in theirs} == set(theirs)


def test_gc_removes_the_weights_that_an_index_names_and_no_others(site):
    old, _ = nights(site, 3, 2)
    site.out.write(f"{old}/model.safetensors.index.json", b'{"weight_map": {"a": "layers-0.safetensors"}}')
    for name in ("layers-0", "awq"):
        site.out.write(f"{old}/{name}.safetensors", b"{}")
    collect_models(site.out, 1)
    assert list(site.out.list(old)) == [f"{old}/awq.safetensors"]


def test_gc_spares_the_model_that_the_recipe_has_for_its_base(site):
    (first,) = nights(site, 3)
    second = site.train(site.publish(1), 2, base=site.out.url(first))
    site.run(second)
    assert collect_models(site.out, 1).kept == [second, first]


def test_gc_spares_a_model_that_is_being_trained_or_judged_or_whose_run_can_go_on(site):
    abandoned = site.publish(4)
    first, second = nights(site, 3, 2)
    stopped = site.publish(2)
    for version, name in itertools.product((abandoned, stopped), CHECKPOINT):
        site.out.write(f"{version}/{name}", b"{}")
    with lease(site.out, "train", abandoned):
        assert set(collect_models(site.out, 1, dry_run=True).kept) == {second, abandoned, stopped}
    assert set(collect_models(site.out, 1, dry_run=True).kept) == {second, stopped}
    killed = site.train(stopped, 1)
    assert set(collect_models(site.out, 1, dry_run=True).kept) == {second, killed}
    site.while_comparing = [lambda: (roll_back(site.out, first), collect_models(site.out, 1))]
    site.run(killed)
    assert site.whole == {first, second, killed}


def test_gc_that_is_killed_leaves_no_model_that_looks_whole_and_the_next_ends_its_work(deploy, tmp_path, monkeypatch):
    nights(deploy(tmp_path / "whole"), 3, 2)
    remove = Store.remove
    for removals in itertools.count(1):
        site = deploy(shutil.copytree(tmp_path / "whole", tmp_path / str(removals)))
        (old,) = site.whole - {site.current["version"]}

        def remove_some(store, names, removals=removals):
            names = list(names)
            remove(store, names[:removals])
            if len(names) > removals:
                raise Killed

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(Store, "remove", remove_some)
            collect_models(site.out, 1)
            break
        left = {name.removeprefix(f"{old}/") for name in site.out.list(old)}
        assert "training.json" not in left
        assert "model.safetensors" in left or not {"config.json", "adapter/adapter_config.json"} & left
        collect_models(site.out, 1)
        assert old not in site.out.names(of_folders=True)
    assert removals > 5


def test_a_model_of_release_90538a5_can_be_listed_chosen_and_removed_whole(site):
    stored = ROOT / "tests" / "stored" / "90538a5" / "run"
    old = json.loads((stored / "training.json").read_bytes())["dataset_version"]
    shutil.copytree(stored, site.out.url(old))
    assert statuses(site.out.root) == ["not judged"]
    sft("rollback", site.out.root, old)
    new = site.night(0, 3).version
    sft("rollback", site.out.root, new)
    sft("gc", site.out.root, "--keep", 1)
    assert (old in site.out.names(of_folders=True), site.whole) == (False, {new})


STEPS = st.lists(
    st.tuples(st.sampled_from(["publish", "run", "run", "rollback", "undo", "gc", "gc models"]), st.integers(0, 4)),
    min_size=6,
    max_size=16,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(steps=STEPS, losses=st.lists(st.sampled_from([1, 2, 2.05, 3, 6]), min_size=5, max_size=5))
def test_any_order_of_runs_rollbacks_and_gc_gives_the_model_that_the_rules_name(
    deploy, tmp_path_factory, steps, losses
):
    """The oracle knows versions by their place in the order of publication."""
    site = deploy(tmp_path_factory.mktemp("order"))
    published, judged, held, undone = [site.publish(0), site.publish(1)], [], set(), set()
    current = None
    for step, number in steps:
        place = number % len(published)
        version, stored = published[place], list_versions(site.dataset)
        if step == "publish" and len(published) < 5:
            published.append(site.publish(len(published)))
        elif step == "undo" and len(published) < 4:  # The dataset takes back the second of two new versions.
            good, bad = site.publish(len(published)), site.publish(len(published) + 1)
            versions.roll_back(site.dataset, good)
            undone.add(len(published))
            published += [bad, good]
        elif step == "run" and version in stored:
            is_new = version not in site.whole
            site.run(version, losses[place] if is_new else None)
            may_judge = current is None or (place > current and published[current] in stored)
            is_no_worse = losses[place] <= (BASE_LOSS if current is None else losses[current]) + NOISE
            if is_new and may_judge and is_no_worse and place not in held | undone:
                current = place
            judged = [*(each for each in judged if each != place), place] if is_new else judged
        elif step == "rollback" and version in site.whole:
            roll_back(site.out, version)
            if current is not None and (place < current or judged.index(place) < judged.index(current)):
                held |= {current, *range(place + 1, len(published))}
            current, held = place, held - {place}
        elif step == "gc":
            collect_garbage(site.dataset, 1)
            assert current is None or (published[current] in list_versions(site.dataset)) == (
                published[current] in stored
            )
        elif step == "gc models" and judged:
            whole = site.whole
            collect_models(site.out, 1 + number % 2)
            assert len(site.whole) == min(len(whole), 1 + number % 2)
        if judged:
            assert site.current["model"] == (BASE if current is None else site.out.url(published[current]))
            assert current is None or published[current] in site.whole
            assert set(site.tagged) == (set() if current is None else {published[current]} & stored.keys())


def test_the_stored_files_of_format_1_still_name_hold_and_explain(site):
    shutil.copytree(ROOT / "tests" / "stored" / "promotion-format-1", site.out.root)
    listing = json.loads(sft("models", site.out.root, "--json").stdout)
    assert [model["status"] for model in listing["models"]] == ["held", "held", "current"]
    assert ["is worse" in model["reason"] for model in listing["models"]] == [True, False, False]
    assert listing["current"] == f"/srv/sample/models/{listing['models'][2]['version']}"
    current = read_current(site.out)
    assert list(current.held_rows) == current.held
    assert [rows.splits["train"].rows for rows in current.held_rows.values()] == [4, 5]
    assert read_decision(site.out, current.held[0]).drift == pytest.approx(0.05)


@pytest.mark.parametrize("name", ["current.json", "promotion.json"])
def test_a_later_format_is_refused(site, name):
    (version,) = nights(site, 3)
    name = name if name == "current.json" else f"{version}/{name}"
    site.out.write(name, seal(unseal(site.out.read(name)) | {"format": 2}))
    for command in (["models"], ["rollback", version], ["gc", "--keep", 1]):
        assert "Upgrade sft-core" in sft(command[0], site.out.root, *command[1:], status=2).stderr
