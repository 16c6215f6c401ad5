"""What to tell the user about a record that cannot be read, or a field that is not used.

`guesses`, `preferences` and `roles` propose settings, and `trial` tries each on a sample. Only those that pass are
given.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from sft_core.data.advice import Advice
from sft_core.data.ledger import MOST_CHARACTERS, Ledger, storable
from sft_core.errors import RecordError
from sft_core.stages.ingest.advice import guesses, preferences
from sft_core.stages.ingest.advice.columns import Column, columns_of, field_paths, shape_of
from sft_core.stages.ingest.advice.roles import guess_roles
from sft_core.stages.ingest.advice.trial import Sample, Trial
from sft_core.stages.ingest.paths import has_path, value_at
from sft_core.stages.ingest.schemas.labels import truth_of, verdict_of
from sft_core.stages.ingest.schemas.matching import Match
from sft_core.stages.ingest.schemas.media import has_placeholder, holds_media
from sft_core.stages.ingest.schemas.messages import is_message
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.unused import may_be_called
from sft_core.stages.ingest.values import ShapeError, Unread, as_cell

SAMPLE_OBJECTS = 64
_MOST_SHAPES, _MOST_FIELDS, _MOST_OFFERED = 16, 32, 3
_LAST_RESORT = "Map its fields as docs/inputs.md shows, or rewrite each record with a transform."


class Advisor:
    """For one piece of a file. Advice takes time to find, so the first record of a shape speaks for all."""

    def __init__(self, options: MapOptions, named: list[str], sample: Sample, is_table: bool, ledger: Ledger) -> None:
        """`named` are the columns that the settings name. `is_table`: its first line may be no header."""
        self._options, self._named, self._is_table, self._ledger = options, named, is_table, ledger
        self._sample = list(map(_with_examples, sample))
        self._explained: dict[object, RecordError] = {}
        self._advised = 0

    def explain(self, value: dict[str, Any], error: ShapeError) -> RecordError:
        shape = tuple(key for key, item in value.items() if item is not None), error.detail
        if shape not in self._explained:
            if len(self._explained) >= _MOST_SHAPES:
                return RecordError(error.reason, f"{error.detail or 'no known schema fits it.'} {_LAST_RESORT}")
            self._explained[shape] = self._explain(_with_examples(value), error)
        return self._explained[shape].with_traceback(None)

    def _explain(self, value: dict[str, Any], error: ShapeError) -> RecordError:
        reason, detail = error.reason, error.detail or f"no known schema has the shape {shape_of(value)}."
        if not error.detail and (absent := [name for name in self._named if not has_path(value, name)]):
            close = difflib.get_close_matches(absent[0], field_paths(value), n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else "Check the name."
            return RecordError(
                "missing_field", f'the settings name "{absent[0]}", but the record is {shape_of(value)}. {remedy}'
            )
        if not error.detail and (null := [name for name in self._named if value_at(value, name) is None]):
            return RecordError("missing_field", f'"{null[0]}" is null. Fill it in, or remove the record.')
        if not error.detail and self._options.prompt and self._named:
            reason, detail = "missing_field", f"the prompt needs a completion, and the record is {shape_of(value)}."
        if is_message(value):
            detail += " It is one message, and a record must hold a whole chat."
        offered = []
        for advice in islice(self._ways_to_read(value, error), _MOST_OFFERED):
            if len(detail) + len(str(advice)) < MOST_CHARACTERS:
                detail += f" {advice}"
                offered.append(advice)
        detail = storable(detail if offered else f"{detail} {_LAST_RESORT}")
        self._ledger.advice[detail] = offered
        return RecordError(reason, detail)

    def _ways_to_read(self, value: dict[str, Any], error: ShapeError) -> Iterator[Advice]:
        trial = Trial(self._options, self._like(value))
        if error.reason == "unsupported_content":
            media = [key for key in value if holds_media(key, value)]
            ignore = {"ignore": [*(self._options.ignore or ()), *media]}
            if media and "text" in value and not self._options.image_refusal:
                captions = {
                    "columns": self._options.columns | {"completion": "text"},
                    "prompt": f"{{{media[0]}}}Describe this image.",
                }
                if trial.reads(captions):
                    yield Advice("If the text is its caption", captions)
            if not has_placeholder(value) and trial.reads(ignore):
                yield Advice("If the text is complete without it", ignore, is_guess=False)
        elif error.reason == "unknown_role":
            if (roles := guess_roles(trial.sample, self._options.roles)) and trial.reads({"roles": roles}):
                yield Advice("To map the roles", {"roles": roles})
        elif self._options.kind != "sft" and not is_message(value):
            yield from preferences.mappings(trial, self._is_table)
        elif not is_message(value):
            yield from guesses.mappings(trial, self._is_table)

    def for_unused(self, path: str, value: dict[str, Any], match: Match) -> list[Advice]:
        """The settings that would use a field."""
        self._advised += 1
        if self._advised > _MOST_FIELDS:
            return []
        trial = Trial(self._options, self._like(_with_examples(value)))
        if match.name == "text":
            plainest = Advice("", {"columns": {"prompt": match.keys["text"], "completion": path}})
            found = list(guesses.mappings(trial, is_table=False))
            found += [] if any(way.settings == plainest.settings for way in found) else [plainest]
            return [advice._replace(condition="For a chat") for advice in found if trial.uses(path, advice.settings)][
                :2
            ]
        values = [value_at(item, path) for item in trial.sample]
        is_flag = any(isinstance(item, bool) for item in values)
        if may_be_called(path, "desirable", "rejected") or is_flag:
            return [*preferences.as_rejected(trial, path), *_filters(path, values, self._options)]
        uses = guesses.uses_of(Column(path, values), match, columns_of(trial.sample), self._options)
        return [advice for advice in uses if trial.uses(path, advice.settings)][:1]

    def _like(self, value: dict[str, Any]) -> Sample:
        return [value, *(other for other in self._sample if other.keys() == value.keys() and other != value)]


def _with_examples(value: dict[str, Any]) -> dict[str, Any]:
    return {key: item.example if isinstance(item, Unread) else item for key, item in value.items()}


def _filters(path: str, values: Iterable[Any], options: MapOptions) -> Iterator[Advice]:
    """A condition that keeps some records of the sample and drops others, if there is one."""
    cells = Counter(as_cell(value, needs_spelling=False) for value in values if isinstance(value, str | int | float))
    if len(cells) < 2 or options.where:
        return
    name = path if re.fullmatch(r"\w+(\.\w+)*", path) else '"' + path.replace('"', '""') + '"'
    if all(re.fullmatch(r"-?\d{1,15}(\.\d{1,15})?", str(cell)) for cell in cells):
        numbers = sorted({float(str(cell)) for cell in cells})
        condition = f"{name} >= {numbers[len(numbers) // 2]:.15g}" if len(numbers) > 1 else ""
    elif all(truth_of(cell) is not None for cell in cells):
        condition = f"{name} = true" if len(set(map(truth_of, cells))) > 1 else ""
    else:  # Of other words, only the user knows which are good.
        condition = next((f"{name} = '{cell}'" for cell in cells if verdict_of(cell)), "")
    if condition:
        yield Advice("Every record is trained. If it is a label to filter by", {"where": condition})
