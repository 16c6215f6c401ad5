"""Makes records of objects, and accounts for each of their fields. One file may mix schemas."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sft_core.config.fields import ALIASES
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest import advice, paths
from sft_core.stages.ingest.files.marked_splits import METADATA, pin_of
from sft_core.stages.ingest.schemas.labels import RECORD_LABELS, UNDESIRABLE, record_label
from sft_core.stages.ingest.schemas.matching import Match, Matcher
from sft_core.stages.ingest.schemas.messages import ROLES, MessageReader, is_chat
from sft_core.stages.ingest.schemas.parts import read_parts
from sft_core.stages.ingest.schemas.shapes import Fields
from sft_core.stages.ingest.schemas.tools import read_tools
from sft_core.stages.ingest.schemas.unused import Keys, UnusedFields, is_metadata, leaves
from sft_core.stages.ingest.values import Unread, lines_of, plain_data, plain_name, structure_in, structure_of

_KNOWN_NAMES = {*(name for names in ALIASES.values() for name in names), *RECORD_LABELS, *METADATA}
_MOST_SHAPES = 256
_SWITCH = re.compile(r"[A-Za-z_-]{0,12}")
"""A `reasoning` column can also say on, off or high."""


class Mapper:
    """For the objects of one source."""

    def __init__(
        self,
        ledger: Ledger,
        columns: Mapping[str, str],
        roles: Mapping[str, str],
        system: str | None = None,
        prompt: str | None = None,
        ignore: Iterable[str] = (),
        also_used: Sequence[str] = (),
    ) -> None:
        """`also_used` are the columns and paths that other settings read."""
        self.needs_all_columns = False
        self._also_used, self._also_used_names = also_used, set(map(plain_name, also_used))
        self._ledger, self._system = ledger, system
        self.unused = UnusedFields(ignore, ledger)
        self._matcher = Matcher(columns, prompt, self.unused.is_ignored)
        self._read_messages = MessageReader(roles, self.unused)
        self._named = [*self._matcher.columns.values(), *self._matcher.placeholders]
        self._paths = [name for name in self._named if "." in name or name == "*"]
        self._explained: dict[tuple[str, ...], RecordError] = {}

    def recognises(self, keys: Iterable[str]) -> bool:
        """Whether columns of these names can make a record."""
        keys = tuple(keys)
        reachable = [path for path in self._paths if paths.first_step(keys, path)[1]]
        match = self._matcher.match((*keys, *reachable))
        return match is not None and match.schema.accepts is None

    def accepts(self, value: Any) -> bool:
        """Whether a value has the shape of a record. It may still be a bad one."""
        if not isinstance(value, dict):
            return is_chat(value)
        try:
            return self._match(self._with_paths(value) if self._paths else value) is not None
        except RecordError:
            return True

    def may_use(self, column: str) -> bool:
        named = (*self._named, *self._also_used)
        is_named = any(paths.first_step([column], name)[0] is not None or name.startswith("*") for name in named)
        return (
            self.needs_all_columns
            or is_named
            or (plain_name(column) in _KNOWN_NAMES and not self.unused.is_ignored(column))
        )

    def __call__(self, value: dict[str, Any]) -> list[Record]:
        if self._paths:
            value = self._with_paths(value)
        match = self._match(value)
        if match is None:
            raise self._explain(value)
        values = {field: value[key] for field, key in match.keys.items()}
        fields = Fields(values, match.keys, match.mapped, self._read_messages, self.unused, self._ledger.warn)
        if match.prompt_keys:
            self._fill_prompt(fields, value, match)
        records = match.schema.read(fields)
        if "split" in values or match.metadata:
            _add_pin(records, fields, [value[key] for key in match.metadata])
        if values or self._system is not None:
            self._add_shared_fields(records, fields)
        if values or (len(value) > len(match.keys) and not self._is_settled(value, match)):
            self._account_for_the_rest(value, match, fields, records[0])
        self._ledger.schemas[match.name] += len(records)
        for warning in match.warnings:
            self._ledger.warn(warning)
        return records

    def _with_paths(self, value: dict[str, Any]) -> dict[str, Any]:
        """Each path that the settings name becomes a column."""
        found = {path: paths.value_at(value, path) for path in self._paths if paths.find_key(value, path) is None}
        return value | {path: item for path, item in found.items() if item is not None}

    def _match(self, value: dict[str, Any]) -> Match | None:
        match = self._matcher.match(tuple(value))
        if None in value.values():  # Tables give every record the columns of all.
            match = self._match_without_nulls(value, match)
        if match is None or not (match.schema.accepts or match.other_keys):
            return match
        if match.schema.accepts:
            return match if match.schema.accepts({field: value[key] for field, key in match.keys.items()}) else None
        return None if match.name == "text" and not match.mapped and self._is_one_message(value) else match

    def _match_without_nulls(self, value: dict[str, Any], declared: Match | None) -> Match | None:
        """A record that lacks its answer must never pass as another schema."""
        present = self._matcher.match(tuple(key for key, item in value.items() if item is not None))
        if declared is None or (present and present.schema is declared.schema):
            return present
        needed = [key for field, key in declared.keys.items() if field in declared.schema.needs]
        missing = [key for key in needed if value[key] is None]
        would_pass = present is None or present.name == "tree" or (present.name == "text" and missing != needed)
        if missing and would_pass:
            raise RecordError("missing_field", f'"{missing[0]}" is null. Fill it in, or remove the record.')
        return present

    def _is_one_message(self, value: dict[str, Any]) -> bool:
        return plain_name(value.get("role")) in ROLES and not self.unused.is_ignored("role")

    def _fill_prompt(self, fields: Fields, value: dict[str, Any], match: Match) -> None:
        assert self._matcher.prompt is not None
        texts = {name: lines_of(value[key], key) for name, key in match.prompt_keys.items()}
        fields.values["prompt"] = self._matcher.prompt.fill(texts)
        fields.names = fields.names | {"prompt": "prompt"}

    def _add_shared_fields(self, records: list[Record], fields: Fields) -> None:
        """Those that any schema may have."""
        group = fields.text("group") if "group" in fields.values else None
        for record in records:
            record.group = group or record.group
        if records[0].kind != "chat":
            return
        tools = variables = None
        if "tools" in fields.values:
            tools = read_tools(fields.values.pop("tools"), fields.names["tools"], self.unused)
        if written := fields.values.pop("chat_template_kwargs", None):
            variables = plain_data(structure_of(written, "chat_template_kwargs", dict))
        self._add_system_prompt(records, fields)
        self._add_reasoning(records[0], fields)
        for record in records:
            record.tools, record.template_kwargs = tools, variables

    def _add_system_prompt(self, records: list[Record], fields: Fields) -> None:
        if not records[0].messages or records[0].messages[0].role == "system":
            return
        system = self._system
        if "system" in fields.values:
            system = self._system_text(fields.values.pop("system"), fields.names["system"]) or system  # Blank is none.
        for record in records if system is not None else ():
            record.messages.insert(0, Message("system", str(system)))

    def _system_text(self, value: Any, name: str) -> str:
        if _is_in_parts(spelled := structure_in(value)):
            value = spelled
        if isinstance(value, dict):  # Gemini's is a message.
            keys = Keys(value)
            keys.take("role")
            value = keys.take("parts", "text", "content") or ""
            self.unused.note_all(keys.unused(), name)
        return read_parts(value, name, self.unused).text if _has_objects(value) else lines_of(value, name)

    def _add_reasoning(self, record: Record, fields: Fields) -> None:
        if "reasoning" not in fields.values or not record.messages:
            return
        answer, written = record.messages[-1], fields.values["reasoning"]
        has_its_own = "reasoning_content" in (answer.extra or {}) or answer.content.lstrip().startswith("<think>")
        is_thought = "reasoning" in fields.mapped or (isinstance(written, str) and not _SWITCH.fullmatch(written))
        if answer.role == "assistant" and is_thought and not has_its_own and (text := fields.text("reasoning")):
            answer.extra = (answer.extra or {}) | {"reasoning_content": text}

    def _is_settled(self, value: dict[str, Any], match: Match) -> bool:
        """Whether its other fields can tell nothing new, as holds for nearly all records after the first."""
        has_nulls = len(value) > len(match.keys) + len(match.other_keys)
        return not (match.labels or has_nulls) and self.unused.settled.issuperset(match.other_keys)

    def _account_for_the_rest(self, value: dict[str, Any], match: Match, fields: Fields, record: Record) -> None:
        labels = self._check_labels(value, match) if record.kind != "text" else []
        left_over = [fields.names[field] for field in fields.values if fields.names[field] in value]
        used = {*match.prompt_keys.values(), *labels}
        nulls = [key for key, item in value.items() if item is None and plain_name(key) not in _KNOWN_NAMES]
        for key in (*match.other_keys, *left_over, *nulls):
            if plain_name(key) in self._also_used_names:
                self.unused.settled.add(key)
            if key in used or key in self.unused.settled:
                continue
            steps = (paths.first_step([key], path) for path in (*self._paths, *self._also_used))
            inside = [rest for root, rest in steps if root and rest]
            for path, item in paths.beside(value[key], inside, key) if inside else [(key, value[key])]:
                self._note_unused(path, item, value, match, record)

    def _check_labels(self, value: dict[str, Any], match: Match) -> list[str]:
        """Returns the keys that were read as labels."""
        verdicts = {key: record_label(key, value[key]) for key in match.labels}
        for key, is_good in verdicts.items():
            if is_good is False:
                detail = f'"{key}" marks it as bad. If that column means something else, set ignore: [{key}].'
                raise RecordError(UNDESIRABLE, detail)
        return [key for key, is_good in verdicts.items() if is_good]

    def _note_unused(self, path: str, item: Any, value: dict[str, Any], match: Match, record: Record) -> None:
        if path in self.unused.settled:
            return
        item = item.example if isinstance(item, Unread) else item
        name = path.rpartition(".")[2]
        is_other_answer = match.name == "preference" and re.search("chosen|rejected|preferred", plain_name(path))
        if is_metadata(name) or is_other_answer or advice.is_row_number(path, item):
            self.unused.note(path, item, None)
        elif _repeats(item, record):
            self.unused.note(path, item, None)
            self.unused.settled.discard(path)
        else:
            self.unused.note(path, item, advice.for_unused(path, item, list(value), match))

    def _explain(self, value: dict[str, Any]) -> RecordError:
        """The first record of a shape speaks for all, since finding advice is slow."""
        keys = tuple(key for key, item in value.items() if item is not None)
        if keys not in self._explained:
            if len(self._explained) >= _MOST_SHAPES:
                self._explained.clear()
            self._explained[keys] = advice.for_unknown(value, self._matcher, _would_read)
        return RecordError(self._explained[keys].reason, self._explained[keys].detail)


def _add_pin(records: list[Record], fields: Fields, metadata: list[Any]) -> None:
    if pin := pin_of(fields.values.get("split")):
        del fields.values["split"]
    for inner in metadata:
        pin = pin or pin_of(inner.get("split") if isinstance(inner, dict) else None)
    for record in records:
        record.pin = pin


def _would_read(value: Any, columns: dict[str, str]) -> bool:
    """Whether advice is right: with these columns and no other setting, the object gives a record."""
    mapper = Mapper(Ledger(), columns, {})
    try:
        return mapper.accepts(value) and bool(mapper(value))
    except RecordError as error:
        return error.reason in ("unknown_role", UNDESIRABLE)


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_in_parts(value: Any) -> bool:
    """Any other JSON in a cell is the system prompt itself."""
    parts = value.get("parts", []) if isinstance(value, dict) else value
    return _has_objects(parts) and all(isinstance(part, dict) and "text" in part for part in parts)


def _repeats(value: Any, record: Record) -> bool:
    """Whether a field only says again what the record has: one of its messages, or all of them in a template."""
    texts = {message.content.strip() for message in record.messages}
    if isinstance(value, str) and record.kind == "chat" and len(texts) > 1:
        lines = (line.strip() for text in texts for line in text.split("\n"))
        if all(line in value for line in lines):
            return True
    return all(isinstance(leaf, str) and (leaf.strip() in texts or leaf in ROLES) for leaf in leaves(value))
