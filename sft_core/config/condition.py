"""The `where` setting: a SQL condition, in polars' dialect.

Records have no schema, and a CSV cell is always text. So the condition decides what each column is read as: a number
where it is compared with one, and so on. No record's result can then depend on the others in its batch.
"""

import re
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice, product
from typing import Literal

import polars as pl

from sft_core.errors import first_line

Kind = Literal["text", "number", "integer", "time", "flag", "list", "text or null"]
TYPES: dict[Kind, pl.DataType] = {
    "text": pl.String(),
    "number": pl.Float64(),
    "integer": pl.Int128(),
    "time": pl.Datetime(),
    "flag": pl.Boolean(),
    "list": pl.List(pl.String),
    "text or null": pl.String(),
}
_SAMPLES: dict[Kind, object] = {"number": 1.0, "integer": 1, "time": datetime(2024, 1, 2), "flag": True, "list": ["1"]}
_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\d[\d.e]*|[^\W\d]\w*(?:\.(?:\w+|\*))*""")
_USE, _NUMBER, _COMPARED = r"@(\d+)@", r"[-+]?\.?\d", r"\s*(?:[<>=!]=?|<>|[-+*/%])\s*"
_TIME = r"(?:date|timestamp|datetime)\b"
_SHOWN_BY: list[tuple[Kind, str]] = [
    ("time", rf"{_USE}(?:(?:{_COMPARED}|\s*(?:not\s+)?between\s+)(?:'d?'\s*::\s*)?|\s+as\s+|\s*::\s*){_TIME}"),
    ("time", rf"\b(?:year|quarter|month|week|day|hour|minute|date|date_part|extract|strftime)\s*\([^@()]*{_USE}"),
    ("integer", rf"{_USE}(?:{_COMPARED}|\s*(?:not\s+)?(?:between\s+|in\s*\([^()]*?))-?\d{{16}}"),  # Past a float.
    ("number", rf"{_USE}(?:{_COMPARED}|\s*(?:not\s+)?(?:between\s+|in\s*\(\s*)){_NUMBER}"),
    ("number", rf"(?<![@\w])\d[\d.e]*{_COMPARED}{_USE}"),
    ("flag", rf"{_USE}\s*(?:[=!]=?|<>|is(?:\s+not)?)\s*(?:true|false)\b"),
    ("flag", rf"(?:^|\b(?:and|or|not)\b)[\s(]*{_USE}(?=[\s)]*(?:$|(?:and|or)\b))"),
    ("text or null", rf"{_USE}\s*is\s+(?:not\s+)?null\b"),
]
_TWO_COLUMNS = re.compile(
    rf"(?i)(^|\(|\b(?:and|or|not)\b)\s*{_USE}\s*([<>=!]=?|<>)\s*{_USE}(?=\s*(?:$|\)|(?:and|or)\b))"
)
_ORDERED_BY_DATE = re.compile(rf"(?i){_USE}\s*(?:[<>]=?\s*'d'|(?:not\s+)?between\s+'d'\s+and\s+'d')(?!\s*::)")
_MOST_TRIES = 1024


@dataclass(frozen=True)
class Condition:
    expression: pl.Expr
    inputs: dict[str, tuple[str, Kind]]
    """For each column of the expression: the path that it is read from, and as what."""

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Raises ValueError."""
        sql, paths, strings = _with_numbered_uses(text)
        kinds: dict[int, Kind] = {}

        def as_numbers_or_texts(match: re.Match[str]) -> str:
            left, right, new = int(match[2]), int(match[4]), len(paths)
            paths.extend([paths[left], paths[right]])
            kinds.update({left: "text", right: "text", new: "number", new + 1: "number"})
            return f"{match[1]} coalesce(@{new}@ {match[3]} @{new + 1}@, @{left}@ {match[3]} @{right}@)"

        sql = _TWO_COLUMNS.sub(as_numbers_or_texts, sql)
        sql = _ORDERED_BY_DATE.sub(lambda match: match[0].replace("'d'", "timestamp 'D'"), sql)
        for kind, pattern in _SHOWN_BY:
            # The bounds of a BETWEEN look like a flag after AND.
            for use in re.findall(pattern, re.sub(r"(?i)\b(between\s+\S+\s+)and\b", r"\1&", sql), re.IGNORECASE):
                kinds.setdefault(int(use), kind)
        kinds = _with_the_rest_typed(sql, strings, kinds, len(paths))
        expression, inputs = _compile(sql, strings), {f"c{use}": (path, kinds[use]) for use, path in enumerate(paths)}
        if not _is_row_separable(expression, {name: TYPES[kind] for name, (_, kind) in inputs.items()}):
            raise ValueError("a condition sees one record at a time, so it cannot use an aggregate or a window")
        return cls(expression, inputs)

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for path, _ in self.inputs.values()))


def as_time(value: object) -> datetime | None:
    """A date or time in ISO form, in UTC."""
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) and "-" in value else None
        return moment.astimezone(UTC).replace(tzinfo=None) if moment and moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def _with_numbered_uses(text: str) -> tuple[str, list[str], list[str]]:
    """Each use of a column becomes @n@, and each string '', or 'd' if it is a date. Also returns those, in order."""

    def quoted(match: re.Match[str]) -> str:
        return f'"{match[0]}"' if re.match(r"[^\W\d]\w*\.", match[0]) else match[0]

    expression = _expression(_TOKEN.sub(quoted, text))
    if not expression.meta.root_names():
        raise ValueError(
            "it names no column. Text goes in single quotes, and a column's name in none or in double ones"
        )
    names, paths, strings = set(expression.meta.root_names()), [], []

    def numbered(match: re.Match[str]) -> str:
        if match[0].startswith("'"):
            strings.append(match[0])
            return "'d'" if as_time(match[0][1:-1]) else "''"
        name = match[0][1:-1].replace('""', '"') if match[0][0] in '"`' else match[0]
        if name not in names:
            return match[0]
        is_type = re.search(r"(?i)(\bas|::)\s*$", text[: match.start()])
        if is_type or text[match.end() :].lstrip().startswith("("):
            return match[0]
        paths.append(name)
        return f"@{len(paths) - 1}@"

    return _TOKEN.sub(numbered, text).strip(), paths, strings


def _with_the_rest_typed(sql: str, strings: list[str], kinds: dict[int, Kind], uses: int) -> dict[int, Kind]:
    """Such as the arguments of functions: each is text if polars takes that, and else what it does take."""
    probe = _compile(re.sub(r"(?<![@\w])\d*\.\d+", "1", sql), strings)  # It would compare text with a decimal as text.
    rest, problem = [use for use in range(uses) if use not in kinds], None
    options: list[Kind] = ["text", "number", "flag", "list"]
    guesses = islice(product(options, repeat=len(rest)), _MOST_TRIES)
    for guess, text in product(guesses, ("2024-01-02", "1")):  # A text may be cast to a date, or to a number.
        tried = kinds | dict(zip(rest, guess, strict=True))
        sample = pl.DataFrame(
            [pl.Series(f"c{use}", [_SAMPLES.get(kind, text)], TYPES[kind]) for use, kind in tried.items()]
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                if sample.select(probe).dtypes == [pl.Boolean]:
                    return tried
        except pl.exceptions.PolarsError as error:
            problem = problem or first_line(error)
    raise ValueError(f"{problem or 'it is not true or false'}. Write a condition, such as score >= 4")


def _is_row_separable(expression: pl.Expr, schema: dict[str, pl.DataType]) -> bool:
    """polars moves a filter ahead of other work only if it sees one row at a time. polars 1 has no call to ask."""
    plan = pl.LazyFrame(schema=schema).with_columns(other=1).filter(expression).explain()
    return not plan.startswith("FILTER")


def _compile(sql: str, strings: list[str]) -> pl.Expr:
    remaining = iter(strings)

    def restored(match: re.Match[str]) -> str:
        if match[1]:
            return f"c{match[1]}"
        string = next(remaining)
        return f"'{as_time(string[1:-1])}'" if match[0] == "'D'" else string

    return _expression(re.sub(rf"{_USE}|'[dD]?'", restored, sql))


def _expression(sql: str) -> pl.Expr:
    try:
        return pl.sql_expr(f"({sql}\n)")  # Without brackets, a stray last word would be taken for an alias.
    except pl.exceptions.PolarsError as error:
        raise ValueError(
            f"it is not valid SQL: {first_line(error)}. Write it as in score >= 4 and lang = 'en'"
        ) from None
