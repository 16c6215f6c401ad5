"""Matches the keys of an object to a schema, with the user's `columns` and `prompt`. It never looks at a value."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from sft_core.config.fields import ALIASES, FIELD_OF
from sft_core.config.prompt import Prompt
from sft_core.data.examples import Kind
from sft_core.stages.ingest.files.marked_splits import METADATA
from sft_core.stages.ingest.paths import find_key, first_step
from sft_core.stages.ingest.schemas.choices import option_columns
from sft_core.stages.ingest.schemas.fields import PROMPT_FIELDS
from sft_core.stages.ingest.schemas.media import may_hold_media
from sft_core.stages.ingest.schemas.shapes import SCHEMAS, Schema
from sft_core.stages.ingest.schemas.weights import WEIGHT_NAMES
from sft_core.stages.ingest.values import plain_name

_KNOWN_AS = {"conversations": "sharegpt", "instruction/output": "alpaca", "instruction/response": "alpaca"}
_OPTIONAL = {"history", "input", "reasoning", "system", "tools", "choices", "images"}
_OF_ANY_SCHEMA = ("desirable", "images", "media", "ranked", "scores")
_INSTRUCTIONS = ("instruction", "prompt")


class Match(NamedTuple):
    schema: Schema
    name: str
    keys: dict[str, str]
    """The key that holds each field."""
    mapped: set[str]
    prompt_keys: dict[str, str]
    """The key of each placeholder, if the `prompt` setting writes the user turn."""
    option_columns: list[str]
    labels: list[str]
    weights: list[str]
    media: list[str]
    other_keys: list[str]
    metadata: list[str]
    """Those of the others that may hold the record's split."""
    warnings: list[str]


class Matcher:
    def __init__(
        self, columns: Mapping[str, str], prompt: str | None, is_ignored: Callable[[str], bool], kind: Kind
    ) -> None:
        self._kind, self._by_no_name = kind, (*_OF_ANY_SCHEMA, "rejected") if kind == "sft" else _OF_ANY_SCHEMA
        self.columns = {FIELD_OF.get(field, field): column for field, column in columns.items()}
        self.prompt = Prompt(prompt) if prompt else None
        self._is_ignored = is_ignored
        self.match = lru_cache(maxsize=256)(self._match)

    @property
    def placeholders(self) -> list[str]:
        """Those that name columns. The prompt of parallel text is filled later."""
        return sorted(self.prompt.names) if self.prompt and "src" not in self.prompt.names else []

    def _match(self, keys: tuple[str, ...]) -> Match | None:
        mapped = _keys_of(self.columns, keys)
        prompt_keys = _keys_of({name: name for name in self.prompt.names}, keys) if self.prompt else {}
        is_prompted = self.prompt is not None and len(prompt_keys) == len(self.prompt.names)
        candidates = self._candidates(keys, mapped)
        found = _first_choices(candidates, mapped, is_prompted)
        chosen = {*mapped, "prompt"} if is_prompted else set(mapped)
        schema = _best_schema({*found, *chosen}, chosen)
        if schema is None or self._needs_absent_settings(schema, mapped, is_prompted):
            return None
        name = schema.name.format_map({"prompt": "prompt"} | {field: plain_name(key) for field, key in found.items()})
        warnings = self._warnings(schema, mapped, is_prompted, candidates)
        if is_prompted and schema.takes_prompt:
            found = {field: key for field, key in found.items() if field not in (*PROMPT_FIELDS, "dialogue")}
        else:
            prompt_keys, chosen = {}, set(mapped)
        others = [key for key in keys if key not in (*found.values(), *prompt_keys.values())]
        free = [key for key in others if not self._is_ignored(key)]
        labels = [] if "desirable" in mapped else [key for key in free if plain_name(key) in ALIASES["desirable"]]
        weights = [key for key in free if plain_name(key) in WEIGHT_NAMES]
        media = list(filter(may_hold_media, [*free, *prompt_keys.values()]))
        options = option_columns(free) if "completion" in schema.needs and "choices" not in found else []
        metadata = [key for key in others if plain_name(key) in METADATA and not self._is_ignored(f"{key}.split")]
        name = _KNOWN_AS.get(name, name)
        return Match(
            schema, name, found, chosen, prompt_keys, options, labels, weights, media, others, metadata, warnings
        )

    def _candidates(self, keys: tuple[str, ...], mapped: dict[str, str]) -> dict[str, list[str]]:
        """For each field that the user did not map, the keys that have one of its names."""
        by_name = {plain_name(key): key for key in reversed(self._free_keys(keys, mapped))}
        options = {field: [by_name[name] for name in names if name in by_name] for field, names in ALIASES.items()}
        unmapped = {field: keys for field, keys in options.items() if field not in (*self.columns, *self._by_no_name)}
        # An instruction and a question are two parts of a prompt, and so are an input and its context.
        prompts, inputs = unmapped.get("prompt", []), unmapped.get("input", [])
        if prompts and plain_name(prompts[0]) in _INSTRUCTIONS:
            unmapped["question"] = [key for key in prompts if plain_name(key) not in _INSTRUCTIONS]
            unmapped["prompt"] = [key for key in prompts if plain_name(key) in _INSTRUCTIONS]
        unmapped |= {"input": inputs[:1], "context": inputs[1:]}
        return {field: found for field, found in unmapped.items() if found}

    def _free_keys(self, keys: tuple[str, ...], mapped: dict[str, str]) -> list[str]:
        paths = [key for field, key in mapped.items() if field != "group"] + self.placeholders
        reached_into = {first_step([key for key in keys if key != path], path)[0] for path in paths if "." in path}
        return [key for key in keys if key not in (*mapped.values(), *reached_into) and not self._is_ignored(key)]

    def _needs_absent_settings(self, schema: Schema, mapped: dict[str, str], is_prompted: bool) -> bool:
        """A mistyped column must never let a record pass as something else.

        But a recipe's settings reach all its sources, so whole chats and parallel documents, which cannot be mistaken,
        may do without them.
        """
        absent = self.columns.keys() - mapped.keys()
        can_be_mistaken = schema.takes_prompt or schema.name in ("text", "tree", "token ids")
        lacks_content = bool(absent - _OPTIONAL) or self._ignores_prompt(schema, is_prompted)
        return bool(absent & {"group", "desirable"}) or (can_be_mistaken and lacks_content)

    def _ignores_prompt(self, schema: Schema, is_prompted: bool) -> bool:
        return bool(self.placeholders) and not (is_prompted and schema.takes_prompt)

    def _warnings(
        self, schema: Schema, mapped: dict[str, str], is_prompted: bool, candidates: dict[str, list[str]]
    ) -> list[str]:
        absent = [self.columns[field] for field in sorted(self.columns.keys() - mapped.keys())]
        warnings = [f'some records lack the column "{column}", and are read without it.' for column in absent]
        if self._ignores_prompt(schema, is_prompted):
            warnings.append("some records are whole chats or documents, and do not use the prompt.")
        for field in sorted({*schema.needs, "input"} - ({"prompt", "input"} if is_prompted else set())):
            if len(options := candidates.get(field, [])) > 1:
                both = f'"{options[0]}" and "{options[1]}" could both be the {field}'
                warnings.append(f"{both}, and the first is used. Choose with columns.")
        other = "rejected" if "chosen" in schema.needs else "non_preferred_output"
        other = mapped.get("rejected", other)
        is_pair = self._kind == "sft" and (schema.name == "preference" or "rejected" in mapped)
        if is_pair and not any(map(self._is_ignored, ("rejected", other))):
            warnings.append(
                "preference data: the chosen answer is trained, and the rejected one is not used. "
                "To train on both, set kind: pairs. "
                f"If the chosen one is all that you want, say so with ignore: [{other}]."
            )
        return warnings


def _keys_of(names: Mapping[str, str], keys: tuple[str, ...]) -> dict[str, str]:
    found = {field: find_key(keys, name) for field, name in names.items()}
    return {field: key for field, key in found.items() if key is not None}


def _first_choices(candidates: dict[str, list[str]], mapped: dict[str, str], is_prompted: bool) -> dict[str, str]:
    found = {field: options[0] for field, options in candidates.items()} | mapped
    if is_prompted and "completion" not in found and "summary" in found:
        found["completion"] = found.pop("summary")
    return found


def _best_schema(fields: set[str], chosen: set[str]) -> Schema | None:
    """What the user maps or prompts for comes before what merely has a known name."""
    fitting = [schema for schema in SCHEMAS if schema.needs <= fields]
    if "prompt" in chosen:
        fitting = [schema for schema in fitting if schema.name != "tree"]
    return max(fitting, key=lambda schema: len(schema.needs & chosen), default=None)
