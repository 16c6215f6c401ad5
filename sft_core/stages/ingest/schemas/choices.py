"""Multiple choice: the options follow the question, each with the mark by which an answer can name it."""

import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from sft_core.data.evidence import Evidence
from sft_core.stages.ingest.paths import rows_of_columns
from sft_core.stages.ingest.values import as_parsed, plain_name, structure_in, text_of

_COLUMN = re.compile(r"(?:op|opt|option|choice|sol|ending|alternative)[ _]?([a-j\d])|(?:ans[ _]|answer[ _])?([a-j])")
_MARK = re.compile(r"\(?([A-Za-z]|\d{1,2})[.):]?")
_MARKED = re.compile(r"\(?([A-Za-z]|\d{1,2}) ?[.):、．]")
_SECOND_MARK = re.compile(r"(?<!\w)\(?[Bb1][.):]\s|\n- ")
_FROM_ZERO, _FROM_ONE, _NUMBERED = "an answer is option 0", "options count from 1", "answers number an option"


class Options(NamedTuple):
    texts: list[str]
    marks: list[str] | None = None
    """Their own, such as A and B."""


def option_columns(keys: Iterable[str]) -> list[str]:
    """Columns such as A, B and C, or option1 and option2."""
    found = {mark: key for key in keys if (mark := _mark_of_column(key))}
    marks = "".join(sorted(found))
    is_series = len(marks) > 1 and any(series.startswith(marks) for series in ("abcdefghij", "0123456789", "123456789"))
    return [found[mark] for mark in marks] if is_series else []


def _mark_of_column(key: str) -> str:
    match = _COLUMN.fullmatch(plain_name(key))
    return match[1] or match[2] if match else ""


def options_in_columns(value: dict[str, Any], columns: list[str]) -> Options | None:
    return options_in({_mark_of_column(key).upper(): value[key] for key in columns if value[key] not in (None, "")})


def options_in(value: Any) -> Options | None:
    """Of a list of texts, of objects with a label and a text, or of an object by mark. None for any other value."""
    value, marks = structure_in(value), None
    if isinstance(value, dict):
        if all(_MARK.fullmatch(key) for key in value):
            value = [{"label": key, "text": item} for key, item in value.items()]
        else:
            value = rows_of_columns(value)
    if not isinstance(value, list) or len(value) < 2:
        return None
    if all(isinstance(item, dict) for item in value):
        labels = [item.get("label", item.get("key")) for item in value]
        marks = labels if all(isinstance(label, str) and _MARK.fullmatch(label) for label in labels) else None
        value = [item.get("text", item.get("value")) for item in value]
    if any(item is None or isinstance(item, dict | list) for item in value):
        return None
    return Options([text_of(item, "choices") for item in value], marks)


def answer_needs(value: Any, question: str, answer: str) -> bool:
    """Whether the answer is a bare letter, which only the options in this value can explain."""
    options = options_in(as_parsed(value)) if len(answer) == 1 and answer in string.ascii_uppercase else None
    return options is not None and not are_listed_in(question, options, answer)


def are_listed_in(question: str, options: Options, answer: Any) -> bool:
    """A question may name them with no marks, as in "Is it red or blue?". That will do if the answer is one of them."""
    if not all(text.strip() in question for text in options.texts):
        return False
    return answer in options.texts or all(map(_MARKED.match, options.texts)) or bool(_SECOND_MARK.search(question))


def listed(options: Options, answer: Any, from_one: bool, evidence: Evidence) -> str:
    """One a line. Where the answer is a number, so are the marks, and the source shows where they start."""
    texts, marks = options
    if all(map(_MARKED.match, texts)) and not texts[0][0].isdigit():
        return "\n".join(texts)
    if _is_number(answer, texts):
        evidence.counts[_NUMBERED] += 1
        evidence.counts[_FROM_ZERO] += int(answer) == 0
        evidence.counts[_FROM_ONE] += int(answer) == len(texts) or (marks is not None and marks[0] == "1")
        marks = [str(number + from_one) for number in range(len(texts))]
    elif marks is None or (marks[0].isdigit() and str(answer).strip().isalpha()):
        letters = string.ascii_lowercase if answer in tuple(string.ascii_lowercase) else string.ascii_uppercase
        marks = list(letters) if len(texts) <= len(letters) else [str(n) for n in range(1, len(texts) + 1)]
    return "\n".join(f"{mark.strip('.():')}. {text}" for mark, text in zip(marks, texts, strict=False))


def _is_number(answer: Any, texts: list[str]) -> bool:
    """Of an option. Digits in quotes that are also an option's text mean that text."""
    if type(answer) is str and answer.isascii() and answer.isdecimal() and len(answer) < 4 and answer not in texts:
        answer = int(answer)
    return type(answer) is int and 0 <= answer <= len(texts)


def count_from_one(evidence: Evidence) -> bool:
    return bool(evidence.counts[_FROM_ONE]) and not evidence.counts[_FROM_ZERO]


def start_is_unknown(evidence: Evidence) -> bool:
    return bool(evidence.counts[_NUMBERED]) and not (evidence.counts[_FROM_ONE] or evidence.counts[_FROM_ZERO])
