"""A recipe's file means what it says, or stops with all that is wrong in it."""

import pytest

from sft_core import Recipe, SftError

BASE = "out: data\ntokenizer: model\n"


@pytest.fixture
def load(tmp_path):
    def run(text):
        (tmp_path / "r.yaml").write_text(BASE + text)
        return Recipe.from_file(tmp_path / "r.yaml")

    return run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sources: [a]\nseed: 1\nsources: [b]", 'r.yaml:5: "sources" is set again, after line 3'),
        ("sources:\n  - path: a\n    weight: 2\n    path: b", 'r.yaml:6: "path" is set again, after line 4'),
        ("sources: [a]\ncolumns: {prompt: q, 'prompt': r}", 'r.yaml:4: "prompt" is set again, after line 4'),
        ("sources:\n  - <<: {path: a, path: b}", 'r.yaml:4: "path" is set again'),
        ("sources: [a]\nout: b\ntrain: {epochs: 1, epochs: 2}", r'r.yaml:4: "out" .*r.yaml:5: "epochs"'),
    ],
)
def test_a_key_that_a_mapping_has_twice_stops_with_its_line(load, text, message):
    with pytest.raises(SftError, match=message):
        load(text)


def test_anchors_and_merge_keys_work_and_may_be_overridden(load):
    recipe = load(
        "sources:\n"
        "  - &first {path: a, weight: 2, system: &system Be brief.}\n"
        "  - &second {<<: *first, path: b}\n"
        "  - {path: c, <<: [*second, *first], weight: 3, src_lang: *system}\n"
    )
    assert [(source.path, source.weight) for source in recipe.sources] == [("a", 2), ("b", 2), ("c", 3)]
    assert {source.system for source in recipe.sources} == {"Be brief."}


def test_eight_unknown_fields_are_all_named_and_the_known_ones_listed_once(load):
    names = ["max_lenght", "val_fracton", "qqq", "www", "xxx", "yyy", "{zzz}", 7]
    with pytest.raises(SftError) as caught:
        load("sources: [a]\n" + "".join(f"{name!r}: hunter2\n" for name in names))
    message = str(caught.value)
    assert [name for name in names if f'"{name}"' not in message] == []
    assert ('Did you mean "val_fraction"?' in message, message.count("The fields are")) == (True, 1)
    assert "hunter2" not in message


def test_the_unknown_fields_and_bad_values_of_every_level_come_in_one_message(load):
    with pytest.raises(SftError) as caught:
        load(
            "sources: [a, {path: b, wieght: 2, shaer: 1}]\nsede: 1\nmax_length: 1\ngates: {max_shrnk: 0.1}\n"
            "train: {model: m, out: o, epocs: 2}\ntemplate: {prompt: ['{{query}}'], sepp: []}\n"
        )
    places = {"sede": "r.yaml", "wieght": "sources.1", "shaer": "sources.1", "max_shrnk": "gates", "epocs": "train"}
    for name, place in (places | {"sepp": "template"}).items():
        assert f'{place}: unknown field "{name}". Did you mean' in str(caught.value)
    assert "max_length: Input should be greater" in str(caught.value)


def test_from_python_too_every_unknown_field_is_named():
    with pytest.raises(ValueError, match=r'(?s)"sede".*"wieght"'):
        Recipe(sources=[{"path": "a", "wieght": 2}], out="data", tokenizer="model", sede=1)
