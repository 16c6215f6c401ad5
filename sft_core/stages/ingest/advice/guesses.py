"""Proposes settings from the names and values of a sample's columns, the likeliest first."""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from sft_core.config.fields import ALIASES, FIELD_OF, HINTS
from sft_core.data.advice import Advice
from sft_core.stages.ingest.advice.columns import Column, columns_of
from sft_core.stages.ingest.advice.roles import guess_roles
from sft_core.stages.ingest.advice.trial import Trial
from sft_core.stages.ingest.languages import guess_language
from sft_core.stages.ingest.schemas.choices import answer_needs, option_columns
from sft_core.stages.ingest.schemas.fields import PROMPT_FIELDS
from sft_core.stages.ingest.schemas.matching import Match
from sft_core.stages.ingest.schemas.messages import is_chat
from sft_core.stages.ingest.schemas.nesting import lists_of_objects, records_at
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.unused import is_metadata, may_be_called, words_of
from sft_core.stages.ingest.values import holds_objects, plain_name, structure_in

Settings = dict[str, Any]
_CONTENT_FIELDS = ("messages", "prompt", "input", "choices", "completion", "text", "src", "trg")
_NEVER_IN_PROMPT = ("completion", "reasoning", "desirable", "tools", "history", "class")
_SQL = re.compile(r"(?:SELECT|select|WITH) ")
_ONE_OF_SEVERAL = re.compile(r"(?i)[ _.]?\d\Z|[ _][abjk]\Z")
_AS_OBJECT = "If the answer is one object of several columns"
_TITLES = ("name", "title", "headline", "subject")
_INNER_OBJECTS = 64
_ENOUGH_TO_TELL_A_LANGUAGE = 60


def mappings(trial: Trial, is_table: bool) -> Iterator[Advice]:
    """Ways to read objects that fit no schema. Each has passed the trial. Names count for more than places."""
    columns = columns_of(trial.sample)
    if is_table and _looks_like_data(columns) and (found := list(_with_no_header(trial))):
        return iter(found)
    is_document = sum(column.language is not None and column.is_text for column in columns) > 1
    found = [] if is_document else list(_nested(trial, by_name=True))
    if not any(advice.settings["records"] == "*" for advice in found):
        found += _passing(trial, chain(_chats(columns, trial), _by_name(columns)))
    return _distinct(found or chain(_passing(trial, _by_place(columns)), _nested(trial, by_name=False)))


def _distinct(found: Iterable[Advice]) -> Iterator[Advice]:
    seen = []
    for advice in found:
        if advice.settings not in seen:
            seen.append(advice.settings)
            yield advice


def _passing(trial: Trial, guesses: Iterator[Advice]) -> Iterator[Advice]:
    """The settings that the user has stay, but for the columns that a guess replaces."""
    options = trial.options
    kept = {field: name for field, name in options.columns.items() if FIELD_OF[field] not in _CONTENT_FIELDS}
    for condition, settings, is_guess in guesses:
        settings = settings | {"columns": kept | settings["columns"]}
        if options.prompt and "completion" in settings["columns"]:
            settings = {"columns": {f: n for f, n in settings["columns"].items() if f not in PROMPT_FIELDS}}
        if trial.reads(settings):
            yield Advice(condition, settings, is_guess)


def _nested(trial: Trial, by_name: bool) -> Iterator[Advice]:
    """Lists of objects that are the records. The innermost sees the fields of all around it."""
    paths = [path for path in lists_of_objects(trial.sample[0]) if not _holds_parts_of_a_record(path)]
    paths += [
        f"{path}.{key}" for path in paths for key in _lists_of_questions(next(records_at(trial.sample[0], path), {}))
    ]
    paths.sort(key=lambda path: (not re.search("(?i)train", path), -path.count(".")))
    offered: list[str] = []
    for path in paths:
        if any(inner.startswith(f"{path}.") for inner in offered):
            continue
        found = chain.from_iterable(records_at(value, path) for value in trial.sample)
        sample = [item for item in islice(found, _INNER_OBJECTS) if isinstance(item, dict)]
        if not sample:
            continue
        inner, columns = Trial(trial.options, sample), columns_of(sample)
        guesses = chain(_chats(columns, inner), _by_name(columns)) if by_name else _by_place(columns)
        needs_no_more = by_name and inner.reads({}) and not _is_read_as_text(sample[0])
        if advice := Advice("", {}) if needs_no_more else next(_passing(inner, guesses), None):
            offered.append(path)
            yield Advice(f"If the records are in {path}", {"records": path} | advice.settings)


def _lists_of_questions(value: dict[str, Any]) -> list[str]:
    """Several wordings of one, as an intent of a chatbot has."""
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], str)]
    return [key for key in lists if key.endswith("s") and may_be_called(key, "prompt")]


def _holds_parts_of_a_record(path: str) -> bool:
    return may_be_called(path, "rejected", "completion", "choices") and not may_be_called(
        path.rpartition(".")[2], "prompt"
    )


def _is_read_as_text(value: dict[str, Any]) -> bool:
    names = set(map(plain_name, value))
    return "text" in names and names.isdisjoint((*ALIASES["messages"], *ALIASES["completion"]))


def _looks_like_data(columns: list[Column]) -> bool:
    """Whether the names of a table's columns are rather its first row."""
    for column in columns:
        name = column.path
        is_sentence = len(name.split()) > 4 or name.rstrip().endswith((".", "?", "!", "。", "？"))
        if is_sentence or name in column.texts or (name.isdecimal() and len(columns) > 1 and name not in ("1", "2")):
            return True
    return False


def _with_no_header(trial: Trial) -> Iterator[Advice]:
    rows = [list(trial.sample[0]), *(list(value.values()) for value in trial.sample)]
    numbered = Trial(trial.options, [{str(n): cell for n, cell in enumerate(row, 1)} for row in rows])
    for advice in islice(_passing(numbered, _by_place(columns_of(numbered.sample))), 2):
        condition = f"If its first line is no header, and {advice.condition.removeprefix('If ')}"
        yield Advice(condition, {"header": False} | advice.settings)


def _chats(columns: list[Column], trial: Trial) -> Iterator[Advice]:
    answers = _answers(columns)
    for column in columns:
        first = structure_in(column.values[0])
        is_turns = isinstance(first, list) and (is_chat(first) or column.may_be("messages") or column.name == "history")
        if not is_turns or column.may_be("rejected") or _ONE_OF_SEVERAL.search(column.name):
            continue
        roles = guess_roles([{"chat": value} for value in column.values], trial.options.roles)
        more = {"roles": roles} if roles != trial.options.roles else {}
        chat: Settings = {"columns": {"messages": column.path}} | more
        if answers and not trial.answers_last(chat):
            field = "prompt" if is_chat(first) else "messages"
            yield _advice(answers[0].path, {"columns": {field: column.path, "completion": answers[0].path}} | more)
        yield Advice(f"If {column.path} is the chat", chat)


def _by_name(columns: list[Column]) -> Iterator[Advice]:
    sides = [column for column in columns if column.language and column.is_text]
    if len({column.language for column in sides}) > 1:
        yield _translation(sides[0], next(c for c in sides if c.language != sides[0].language))
    columns = [column for column in columns if not _repeats_the_record(column, columns)]
    answers = _answers(columns)
    classes = _classes(columns)
    questions = [column for column in columns if column.may_be("prompt") and column.is_text]
    follows = list(_answers_after(questions[0], columns)) if questions and not answers else []
    if classes and is_metadata(classes[0].name):  # A category is the answer only where no text is.
        yield from follows
        if not answers:
            yield from (way for way in _by_place(columns) if len(_plain_texts(columns)) == 2)
    for answer in answers or classes[:2]:
        if prompt := _prompt_columns(columns, answer):
            if not answers and answer.is_text and (slots := _slots(columns, prompt, answer)):
                yield Advice(_AS_OBJECT, _exchange(prompt, columns, [answer.path, *slots]))
            yield _advice(answer.path, _exchange(prompt, columns, answer.path))
    yield from follows


def _repeats_the_record(column: Column, columns: list[Column]) -> bool:
    """Whether it is the other columns again, in some template."""
    inside = [other for other in columns if other.is_text and _is_inside(other, column)]
    is_little_else = 2 * sum(len(text) for other in inside for text in other.texts) > sum(map(len, column.texts))
    has_answer = any(other.may_be("completion", "class") for other in inside)
    is_input = column.may_be("prompt", "input") and column.name != "text"
    return len(inside) > 1 and has_answer and is_little_else and not is_input


def _classes(columns: list[Column]) -> list[Column]:
    """The name of a class comes before its number."""
    classes = [c for c in columns if c.may_be("class") and not c.is_bookkeeping]
    classes = [c for c in classes if c.is_scalar or c.name in ("label", "labels")]
    classes.sort(key=lambda c: (is_metadata(c.name), len(set(c.texts)) < 2, _rank(c, "class")))
    if not classes or classes[0].is_text or any(column.is_choices for column in columns):
        return classes
    numbers = classes[0].texts
    names = [c for c in classes if c.is_text and len(set(zip(numbers, c.texts, strict=False))) == len(set(numbers))]
    return names[:1] + classes


def _slots(columns: list[Column], prompt: list[Column], answer: Column) -> list[str]:
    """The columns after a class that are taken from the text, as the slots of an intent are."""
    text = "\n".join(text for column in prompt for text in column.texts)
    later = [column for column in columns[columns.index(answer) + 1 :] if column.is_short and column not in prompt]
    return [column.path for column in later if all(len(value) > 2 and value in text for value in column.texts)]


def _answers_after(question: Column, columns: list[Column]) -> Iterator[Advice]:
    """Where no column is named like an answer, those that follow the question make it up."""
    later = [c for c in columns[columns.index(question) + 1 :] if not c.may_be("input", "system", "notes", "rejected")]
    later = [c for c in later if not (c.is_bookkeeping or c.is_choices or c.may_be("desirable", "reasoning"))]
    parts = [column for column in later if column.is_text] or later
    if not parts or any(_ONE_OF_SEVERAL.search(column.name) for column in parts):
        return
    prompt = [column for column in _prompt_columns(columns, parts[0]) if column not in parts]
    names = list(dict.fromkeys(column.path.partition(".")[0] for column in parts))
    if len(names) > 1:
        yield Advice(_AS_OBJECT, _exchange(prompt, columns, names))
    for name in names:
        yield _advice(name, _exchange(prompt, columns, name))


def _by_place(columns: list[Column]) -> Iterator[Advice]:
    """With no name to go by: a text and its class, two languages, two texts in their order, or one text."""
    classes = [column for column in columns if _may_be_a_side(column) and column.is_class]
    texts = _plain_texts(columns)
    if any(_ONE_OF_SEVERAL.search(column.name) and column.may_be("completion") for column in texts):
        return
    yield from _multiple_choice(columns)
    samples = ["\n".join(column.texts)[:2000] for column in texts[:2]]
    languages = [guess_language(text) for text in samples if len(text) >= _ENOUGH_TO_TELL_A_LANGUAGE and len(texts) > 1]
    if len(set(filter(None, languages))) == 2:
        yield _translation(texts[0], texts[1], (str(languages[0]), str(languages[1])))
    if len(texts) == 2 and not classes:
        first, second = sorted(texts, key=lambda column: column.may_be("completion") - column.may_be("prompt"))
        yield _advice(second.path, _exchange([first], columns, second.path))
        if not (first.may_be("prompt", "input") or second.may_be("completion")):
            yield _advice(first.path, _exchange([second], columns, first.path))
    for column in reversed(classes) if 0 < len(texts) < 4 else ():
        yield _advice(column.path, _exchange(texts, columns, column.path))
    if len(texts) == 2 and classes:
        yield _advice(texts[1].path, _exchange(texts[:1], columns, texts[1].path))
    if len(texts) == 1 and not texts[0].may_be("prompt", "completion"):
        yield Advice("If it is plain text", {"columns": {"text": texts[0].path}})


def _plain_texts(columns: list[Column]) -> list[Column]:
    texts = [column for column in columns if _may_be_a_side(column) and column.is_text and not column.is_class]
    return [column for column in texts if not holds_objects(structure_in(column.values[0]))]


def _may_be_a_side(column: Column) -> bool:
    return not (column.is_bookkeeping or column.may_be("rejected", "notes", "system", "desirable"))


def _multiple_choice(columns: list[Column]) -> Iterator[Advice]:
    """A question, its options, and the letter of one."""
    if len(columns) < 4:
        return
    question, *options, answer = columns
    letters = string.ascii_uppercase[: len(options)]
    if set(answer.texts) <= set(letters):
        lines = [f"{letter}. {{{option.path}}}" for letter, option in zip(letters, options, strict=False)]
        prompt = "\n".join([f"{{{question.path}}}", *lines])
        yield _advice(answer.path, {"prompt": prompt, "columns": {"completion": answer.path}})


def _answers(columns: list[Column]) -> list[Column]:
    found = [c for c in columns if c.may_be("completion") and not c.may_be("rejected", "notes", "system")]
    found = [c for c in found if not (_is_about_an_answer(c) or _ONE_OF_SEVERAL.search(c.name) or c.is_choices)]
    found.sort(key=lambda column: _rank(column, "completion"))
    queries = [c for c in columns if c.is_scalar and c.may_be("prompt") and all(map(_SQL.match, c.texts))]
    return found if found and found[0].is_scalar and "." not in found[0].path else queries + found


def _is_about_an_answer(column: Column) -> bool:
    """Such as answer_id, answer_type or response_score."""
    last = "".join(words_of(column.name)[-1:])
    is_measure = may_be_called(last, "desirable", "reasoning") and last not in ("label", "correct")
    return is_measure or last in ("id", "type", "start", "end", "length", "model", "lang", "language")


def _rank(column: Column, field: str) -> tuple[bool, int]:
    """A name that is a hint comes before one that merely holds a hint."""
    hints, words = HINTS[field], words_of(column.path)
    return plain_name(column.name) not in hints, min((hints.index(w) for w in words if w in hints), default=len(hints))


def _prompt_columns(columns: list[Column], answer: Column) -> list[Column]:
    """Those named like a question or its context, and any other text before the answer."""
    usable = [column for column in columns if column is not answer and _may_be_in_prompt(column, columns)]
    if answer.name in ("text", "value") or answer.path.split(".")[-1].isdecimal():  # Its siblings are about it.
        usable = [column for column in usable if column.path.partition(".")[0] != answer.path.partition(".")[0]]
    named = [column for column in usable if column.may_be("prompt", "input")]
    named = [
        c
        for c in named
        if not (may_be_called(c.path, "completion", "class") or (c.is_constant and is_metadata(c.name)))
    ]
    # Beside a question, a short `source` or `user` says where it came from.
    named = [c for c in named if c.name.lower() in ALIASES["prompt"] or not c.is_short or c.may_be("input")] or named
    others = [c for c in usable if not c.may_be(*_NEVER_IN_PROMPT) and c.is_scalar]
    if named:
        others = [c for c in others if columns.index(c) < columns.index(answer) and not (c.is_short or c.is_constant)]
    others = [column for column in others if not column.has_few_values or " " in "".join(column.texts)]
    if not any(column.may_be("prompt") for column in named):
        others += [c for c in columns[: columns.index(answer)] if c.name.lower() in _TITLES and not c.has_few_values]
    if not (named or others):  # Such as a comment, and the reply to it.
        others = [column for column in columns if column.is_text and column.may_be("notes")][:1]
    chosen = [column for column in columns if column in named or column in others]
    return [column for column in chosen if not any(_is_inside(column, other) for other in chosen)]


def _may_be_in_prompt(column: Column, columns: list[Column]) -> bool:
    is_option = column.is_choices or column.path in option_columns(other.path for other in columns)
    is_other = column.may_be("rejected", "notes", "system") or is_chat(structure_in(column.values[0]))
    return column.is_text and not (is_option or is_other or (_is_about_an_answer(column) and column.is_short))


def _is_inside(column: Column, other: Column) -> bool:
    if len(column.texts) != len(other.texts) or column.texts == other.texts:
        return False
    return all(text in whole for text, whole in zip(column.texts, other.texts, strict=True))


def _exchange(prompt: list[Column], columns: list[Column], answer: str | list[str]) -> Settings:
    asked = "\n".join(text for column in prompt for text in column.texts)
    unknown = [column for column in columns if column.is_choices and column.path not in ALIASES["choices"]]
    unknown = [column for column in unknown if not all(line in asked for line in column.texts[0].split("\n"))]
    choices = {"choices": unknown[0].path} if unknown else {}
    if len(prompt) == 1:
        return {"columns": {"prompt": prompt[0].path, **choices, "completion": answer}}
    return {"prompt": _prompt(prompt), "columns": {**choices, "completion": answer}}


def _prompt(columns: list[Column]) -> str:
    """Parts of which none is a question, such as a premise and a hypothesis, are each named."""
    needs_names = not any(column.may_be("prompt") for column in columns) and columns[0].name
    return "\n".join(f"{c.name}: {{{c.path}}}" if needs_names else f"{{{c.path}}}" for c in columns)


def _advice(answer: str, settings: Settings) -> Advice:
    return Advice(f"If {answer if not answer.isdecimal() else 'column ' + answer} is the answer", settings)


def _translation(src: Column, trg: Column, languages: tuple[str, str] | None = None) -> Advice:
    src_lang, trg_lang = languages or (src.language, trg.language)
    columns = {"src": src.path, "trg": trg.path}
    return Advice("If it is a translation", {"columns": columns, "src_lang": src_lang, "trg_lang": trg_lang})


def uses_of(column: Column, match: Match, columns: list[Column], options: MapOptions) -> Iterator[Advice]:
    """Ways to use a field that a known schema passes over."""
    path = column.path

    def mapping(field: str) -> Settings:
        return {
            "columns": {name: key for name, key in options.columns.items() if FIELD_OF[name] != field} | {field: path}
        }

    if match.name in ("parallel", "token ids"):
        return
    for field in ("reasoning", "system", "tools"):
        if column.may_be(field):
            yield Advice(f"If it is the {field}", mapping(field))
    if not match.schema.takes_prompt:
        yield Advice("If the model needs it", mapping("system"))
        return
    answers = next((c.texts for c in columns if c.path == match.keys.get("completion")), [""])
    if column.is_choices or answer_needs(column.values[0], "", answers[0]):
        yield Advice("If they are the options", mapping("choices"))
    if column.may_be("completion") and match.name != "preference":
        yield Advice("If it is the answer", mapping("completion"))
    elif options.prompt and match.prompt_keys:
        yield Advice("If the model needs it", {"prompt": f"{{{path}}}\n{options.prompt}"})
    else:
        used = {path, *(match.keys[field] for field in (*PROMPT_FIELDS, "dialogue") if field in match.keys)}
        used |= {c.path for c in columns if c.path in match.other_keys and c.is_text and c.may_be("input")}
        order = [column.path for column in columns]
        names = sorted(
            used, key=lambda name: next((n for n, p in enumerate(order) if f"{p}.".startswith(f"{name}.")), 0)
        )
        yield Advice("If the model needs it", {"prompt": _prompt([replace(column, path=name) for name in names])})
