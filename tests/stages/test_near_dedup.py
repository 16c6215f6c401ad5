import json
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.data.records import Message, Record
from sft_core.data.words import Words
from sft_core.stages.similar import index
from tests.stages.overlaps import brute_force, edited, jaccard, prose, real_chats, shingles_of, words_of
from tests.support import BYTES, chat, sft, shared, trl_template, write_jsonl

LIGHT = {"template": "plain", "max_length": 16384}


def removed(built):
    return {line for line, reason in built.losses if reason.endswith("duplicate")}


@given(texts=st.lists(st.text("ab Z9_é-\nЯя日本カ・。🙂", max_size=30), min_size=1, max_size=5))
def test_words_are_cut_and_hashed_as_plain_python_cuts_them(texts):
    words = Words.of([Record("text", [Message("assistant", text, True)]) for text in texts])
    expected = [words_of(text) for text in texts]
    assert np.diff(words.edges).tolist() == list(map(len, expected))
    pairs = set(zip((word for found in expected for word in found), words.hashes.tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({value for _, value in pairs})


@pytest.mark.slow
def test_on_real_chats_with_planted_copies_it_agrees_with_brute_force(build):
    draw = random.Random(0)
    records = real_chats("alpaca_[ehs]*", "conversation_*", "sharegpt_*", "preference_*")
    real = len(records)
    records = records + [edited(record, draw, draw.uniform(0, 0.025)) for record in draw.sample(records, 1500)]
    built = build(records, near_dedup=0.8, template="chatml", max_length=16384)
    # Some real chats are as similar, and stay: they branch into other answers, or go on for another turn.
    expected = {line for line in brute_force(records, 0.8) if line > real}
    assert len(expected) > 1000
    assert len(removed(built) & expected) >= 0.99 * len(expected)
    kept = {int(row["origin"].rpartition(":")[2]) for row in built.rows}
    for reject in (reject for reject in built.rejects if reject["reason"] == "near_duplicate"):
        line, twin, said = re.search(
            r":(\d+) .*:(\d+), with a similarity of (.*)\.", "{origin} {detail}".format(**reject)
        ).groups()
        similarity = jaccard(shingles_of(records[int(line) - 1]), shingles_of(records[int(twin) - 1]))
        assert (int(twin) in kept, int(twin) < int(line), similarity >= 0.8) == (True, True, True)
        assert 0.8 <= float(said) <= similarity + 0.005


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.5, 0.7, 0.95])
def test_any_threshold_agrees_with_brute_force_in_any_script(build, threshold):
    draw = random.Random(1)
    scripts = [lambda n: prose(draw, n), lambda n: "".join(chr(draw.randrange(0x4E00, 0x6000)) for _ in range(n))]
    records = [chat(script(20), script(300)) for script in scripts for _ in range(150)]
    records += [edited(record, draw, draw.uniform(0, 0.3) * (1 - threshold)) for record in records]
    found, expected = removed(build(records, near_dedup=threshold, **LIGHT)), brute_force(records, threshold)
    assert found <= expected
    assert 60 < 0.99 * len(expected) <= len(found) < 290


def test_it_works_across_sources_and_schemas_and_a_chain_is_not_joined(build, tmp_path):
    words = prose(random.Random(2), 140).split()
    first, middle, last = (" ".join(words[start : start + 100]) for start in (0, 8, 16))
    sources = [
        write_jsonl(tmp_path / "a.jsonl", [{"text": first}]),
        write_jsonl(tmp_path / "b.jsonl", [{"question": "Say.", "answer": middle.upper()}, chat("Say.", last)]),
    ]
    (reject,) = build(sources=sources, near_dedup=0.8, **LIGHT).rejects
    assert reject == {
        "origin": f"{sources[1]}:1",
        "reason": "near_duplicate",
        "detail": f"nearly the same as {sources[0]}:1, with a similarity of 0.84.",
    }


def test_agent_chats_that_share_their_system_prompt_and_tools_are_all_kept(build):
    sources = [shared(f"data/messages_tools_{name}.jsonl") for name in ("retail", "stock")]
    built = build(sources=sources, near_dedup=0.8, template=trl_template("qwen2_5"), max_length=32768, read=False)
    assert "near_duplicate" not in built.records.rejected


def test_a_shared_instruction_or_prompt_makes_no_records_alike_and_hides_no_copy(build):
    draw = random.Random(3)
    instruction, document = prose(draw, 500), prose(draw, 400)
    records = [chat(f"{instruction} {prose(draw, draw.randint(6, 60))}", draw.choice(["yes", "no"])) for _ in range(60)]
    records += [chat(document, prose(draw, 12)), chat(document, prose(draw, 12))]
    records.append(chat(f"{instruction} {prose(draw, 90)}", "yes"))
    records.append(chat(records[-1]["messages"][0]["content"] + " please", "yes"))
    assert removed(build(records, near_dedup=0.8, **LIGHT)) == {64}


@pytest.mark.parametrize("where", ["prompt", "anywhere"])
def test_of_many_near_identical_records_one_is_kept_with_work_in_proportion(build, monkeypatch, where):
    draw, similarity, calls = random.Random(4), index.similarity, []
    question, answer = prose(draw, 30), prose(draw, 170)
    records = {
        "prompt": lambda n: chat(f"{question} {n}", answer),
        "anywhere": lambda n: edited(chat(question, answer), draw, 0.005),
    }[where]
    monkeypatch.setattr(index, "similarity", lambda *pair: calls.append(1) or similarity(*pair))
    summary = build(list(map(records, range(600))), near_dedup=0.8, val_fraction=0.1, read=False, **LIGHT)
    assert summary.records.kept == 1
    assert len(calls) < 2 * 600


def test_appending_or_turning_it_on_encodes_nothing_old_and_gives_a_clean_builds_version(build, tmp_path):
    draw, folder = random.Random(5), tmp_path / "raw"
    records = [chat(prose(draw, 10), prose(draw, 100)) for _ in range(40)]
    folder.mkdir()
    write_jsonl(folder / "b.jsonl", records)
    settings = {"sources": [folder], "out": tmp_path / "out", "val_fraction": 0.3, **LIGHT}
    runs = [build(**settings), build(**settings, near_dedup=0.8)]
    write_jsonl(folder / "a.jsonl", [edited(record, draw, 0) for record in records[:9]])
    runs.append(build(**settings, near_dedup=0.8))
    assert [run.summary.partitions.encoded for run in runs] == [1, 0, 1]
    assert runs[2].records.rejected == {"near_duplicate": 9}
    sft("gc", runs[2].url, "--keep", 1)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/cache/*.[0-9]")}
    assert build(**settings, near_dedup=0.7).records.rejected == {"near_duplicate": 9}
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/cache/*.[0-9]")} == before
    for path in before:
        path.write_bytes(path.read_bytes()[::-1])
    for out in ("out", "clean"):
        assert build(**settings | {"out": tmp_path / out}, near_dedup=0.8).summary.version == runs[2].summary.version


def test_the_report_shows_groups_and_contaminated_records_with_their_differences_marked(build, tmp_path):
    text, question = prose(random.Random(6), 80), "How many figs are left when Ana eats two of her five figs?"
    records = [chat("Say.", text + ending) for ending in ("", " <b>one</b>", " two")]
    records.append(chat(question.replace("Ana", "Bo"), "Three."))
    benchmark = write_jsonl(tmp_path / "quiz.jsonl", [{"question": question}])
    built = build(records, near_dedup=0.8, decontaminate=[benchmark], **LIGHT)
    sft("inspect", built.url, "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("2 near-duplicate(s)", "<mark>&lt;b&gt;one", "<mark>Ana ", "<mark>Bo "))
    assert "Benchmark quiz: found 1 of its 1 items" in sft("inspect", built.url).stdout


def text(seed, count):
    return prose(random.Random(str(seed)), count)


def under(system, *turns):
    return {"messages": [{"role": "system", "content": system}, *chat(*turns)["messages"]]}


def calling(prompt, **arguments):
    call = {"type": "function", "function": {"name": "send", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "tool_calls": [call]}]}


def shared_by(n, count=250):
    """A text that each five records have in common."""
    return text(("shared", n // 5), count)


YES_NO = ("Yes", "No")
DIFFERENT = {
    "content in the system prompt": lambda n: under(text(n, 40), "Is this a complaint?", YES_NO[n % 2]),
    "the same with a stock answer": lambda n: under(text(n, 12), "Reply to it.", text(("reply", n % 2), 40)),
    "a question in the system prompt": lambda n: under(f"Say whether it is topic{n % 5}.", shared_by(n), "No"),
    "questions on a document": lambda n: chat(f"{shared_by(n)} {text(n, 8)}?", YES_NO[n % 2]),
    "questions before it": lambda n: chat(f"Does it name thing{n}? {shared_by(n)}", "Yes, the text names it."),
    "questions inside": lambda n: chat(f"{shared_by(n)} Is it colour{n}? {text('format', 50)}", "Yes"),
    "questions in the middle": lambda n: chat(f"{shared_by(n)} {text(n, 9)} {shared_by(n + 99, 60)}", "Yes"),
    "questions with no answer": lambda n: chat(f"{shared_by(n)} {text(n, 8)}?", text("refusal", 30)),
    "questions in a later turn": lambda n: chat(shared_by(n), shared_by(n + 99, 40), f"Is it thing{n}?", "Yes"),
    "other numbers": lambda n: chat(f"{shared_by(n, 60)} {n} {text(0, 60)}", f"{text(1, 40)} {n * 7} {text(2, 40)}"),
    "other numbers, one result": lambda n: chat(f"{shared_by(n)} {n} and {99 - n} {shared_by(n + 99)}", "99"),
    "other numbers in a plain text": lambda n: {"text": f"{shared_by(n)} Twice {n}? {text(0, 30)} {2 * n}."},
    "other names": lambda n: chat(f"{shared_by(n, 60)} name{n} {text(0, 60)}", f"{text(1, 40)} name{n} {text(2, 40)}"),
    "other verdicts": lambda n: chat(f"{shared_by(n, 60)} case{n} {text(0, 60)}", f"{shared_by(n + 99, 60)} grade{n}"),
    "a verdict inside": lambda n: chat(
        f"{shared_by(n)} Is it thing{n}?", f"{shared_by(n + 99, 20)} grade{n} {shared_by(n + 199, 20)}"
    ),
    "one document, one refusal": lambda n: chat(f"{text('all', 250)} Is it thing{n}?", text("refusal", 25)),
    "labels": lambda n: chat(shared_by(n), f"The tone of this review is tone{n % 5}."),
    "emoji": lambda n: chat(shared_by(n), "👍👎🙂😡🎉"[n % 5]),
    "operators": lambda n: chat(f"{shared_by(n)} Is 8 {'+-*/<'[n % 5]} 2 positive?", "Yes"),
    "multiple choice": lambda n: chat(f"{shared_by(n)} Which? A. {text(n, 2)} B. none C. all D. some", "A"),
    "translations": lambda n: chat(f"Into language{n % 5}, the title of: {shared_by(n)}", text(n, 6)),
    "tools in the prompt": lambda n: chat(f"{shared_by(n)} Book city{n}.", f'{{"name": "book", "to": "city{n}"}}'),
    "arguments": lambda n: calling(shared_by(n), body=text(0, 40), to=f"person{n}", footer=text(1, 40)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DIFFERENT)
def test_records_that_teach_different_things_stay_and_their_copies_go(build, kind):
    records = [DIFFERENT[kind](n) for n in range(40)]
    loud = [re.sub(r"\bword\d+", lambda word: f" {word[0].upper()},", json.dumps(record)) for record in records]
    built = build([*records, *loud], BYTES, near_dedup=0.8, template=trl_template("qwen2_5"), max_length=16384)
    assert removed(built) == set(range(41, 81))


COPIES = {
    "a slip in a document with a label": lambda n: [
        chat(f"{text(n, 90)} {word} {text(-n, 90)}", "Yes") for word in ("receive", "recieve")
    ],
    "a boilerplate system prompt": lambda n: [under(text(k, 80), text(n, 9), text(-n, 6)) for k in "ab"],
    "a system prompt or none": lambda n: [chat(text(n, 9), "Yes"), under("Be brief.", text(n, 9), "Yes")],
    "no punctuation": lambda n: [chat(f"{text(n, 9)} {sign}5", f"{sign}7") for sign in ("$", "")],
    "a persona": lambda n: [under(text((k, n), 15), text(n, 9), text(-n, 80)) for k in "ab"],
    "a preamble": lambda n: [chat(start + text(n, 9), text(-n, 50)) for start in ("", "Please answer this for me: ")],
    "a slip on each side": lambda n: [
        chat(f"{text(n, 9)} {a}", f"{text(-n, 60)} {b} {text(n + 99, 60)}") for a, b in ("ab", "cd")
    ],
    "a chat cut short": lambda n: [chat(text(n, 9), text(-n, 90), *more) for more in (["Thanks", "Welcome"], [])],
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_goes_though_it_has_other_words(build, kind):
    records = [record for n in range(1, 21) for record in COPIES[kind](n)]
    assert removed(build(records, BYTES, near_dedup=0.8, template="chatml", max_length=16384)) == set(range(2, 41, 2))


def test_a_shared_instruction_leaves_validation_as_it_is(build):
    records = [
        chat(f"{text('task', 300)} {text(n, 5)} {text('format', 50)}", text(("reply", n % 2), 25)) for n in range(60)
    ]
    sides = [build(records, BYTES, val_fraction=0.3, near_dedup=near, **LIGHT).val for near in (None, 0.8)]
    assert len(sides[0]) == len(sides[1]) > 5


def test_twins_stay_twins_when_what_they_share_becomes_boilerplate(build):
    def story(n):
        return chat(f"{text(0, 60)} {text(n, 3)}", f"{text(1, 100)} {text(-n, 4)}")

    def validation(records, seed):
        built = build(records, BYTES, val_fraction=0.5, max_val=0, near_dedup=0.8, seed=seed, **LIGHT)
        return {int(row["origin"].rpartition(":")[2]) for row in built.val}, built.summary.moved_to_training

    first = [story(1), story(2), story(3)]
    added = [chat(f"{text(0, 60)} {text(n, 60)}", text(-n, 60)) for n in range(9, 20)]
    added += [chat(text(n, 60), f"{text(1, 100)} {text(-n, 100)}") for n in range(20, 31)]
    runs = [(validation(first, seed), validation(first + added, seed)) for seed in range(3)]
    assert any(moved for (_, moved), _ in runs)
    assert all(after & {1, 2, 3} <= before for (before, _), (after, _) in runs)


def test_a_vowel_sign_is_part_of_its_word(build):
    assert removed(build([chat("दाल क्या है?", "यह दाल है।"), chat("दिल क्या है?", "यह दिल है।")], near_dedup=1)) == set()
