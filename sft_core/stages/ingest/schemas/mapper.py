"""Makes records of objects, and accounts for each of their fields. One file may mix schemas."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sft_core.config.fields import ALIASES, FIELD_OF
from sft_core.data.advice import Advice, as_yaml
from sft_core.data.images import INVALID_IMAGE
from sft_core.data.ledger import Ledger
from sft_core.data.records import Parallel, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest import paths
from sft_core.stages.ingest.files.marked_splits import METADATA
from sft_core.stages.ingest.schemas import labels, media, preferences, ranked, unused_content, weights
from sft_core.stages.ingest.schemas.choices import option_columns, options_in_columns
from sft_core.stages.ingest.schemas.common_fields import add_common_fields
from sft_core.stages.ingest.schemas.fields import Fields
from sft_core.stages.ingest.schemas.matching import Match, Matcher
from sft_core.stages.ingest.schemas.messages import ROLES, MessageReader, is_chat, is_message
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.unused import UnusedFields, is_metadata, is_row_number, leaves, may_be_called
from sft_core.stages.ingest.values import ShapeError, Translation, Unread, lines_or_json, plain_name, structure_in

AdviseOnField = Callable[[str, dict[str, Any], Match], list[Advice]]
"""Gets the path of an unused field, and the object that has it."""
_KNOWN_NAMES = {
    *(name for field, names in ALIASES.items() for name in names if field not in ("images", "media")),
    *METADATA,
}
_ANSWERS = ("completion", "chosen", "rejected")
_OTHER_ANSWER = re.compile("chosen|rejected|preferred")


class Mapper:
    """For the objects of one source."""

    def __init__(
        self, options: MapOptions, ledger: Ledger, kept: Sequence[str] = (), filtered_by: Sequence[str] = ()
    ) -> None:
        """`kept` and `filtered_by` are the columns and paths that `keep` and `where` read."""
        self.needs_all_columns = False
        self.advise: AdviseOnField = lambda *_: []
        self.unused = UnusedFields(options.ignore or (), ledger)
        self._options, self._ledger = options, ledger
        self._weight_column = options.loss_weight if isinstance(options.loss_weight, str) else None
        read_by_value = [*filtered_by, *filter(None, [self._weight_column])]
        self._also_used, self._no_labels = [*kept, *read_by_value], set(map(plain_name, read_by_value))
        self._also_used_names = set(map(plain_name, self._also_used))
        columns = {FIELD_OF.get(field, field): names for field, names in options.columns.items()}
        answer = columns.get("completion")
        self._answer_parts = answer if isinstance(answer, list) else []
        one_each = {field: name if isinstance(name, str) else " + ".join(name) for field, name in columns.items()}
        self._matcher = Matcher(one_each, options.prompt, self.unused.is_ignored, options.kind)
        self._read_messages = MessageReader(options.roles, self.unused)
        self.named = [name for name in columns.values() if isinstance(name, str)]
        self.named += [*self._answer_parts, *self._matcher.placeholders]
        """The columns and paths that the settings name."""
        self._paths = [name for name in self.named if "." in name or name == "*"]

    def recognises(self, keys: Iterable[str]) -> bool:
        """Whether columns of these names can make a record."""
        keys = tuple(keys)
        reachable = [path for path in self._paths if paths.first_step(keys, path)[1]]
        if any(paths.first_step(keys, part)[0] for part in self._answer_parts):
            reachable.append(self._matcher.columns["completion"])
        match = self._matcher.match((*keys, *reachable))
        return match is not None and match.schema.accepts is None

    def accepts(self, value: Any) -> bool:
        """Whether a value has the shape of a record. It may still be a bad one."""
        if not isinstance(value, dict):
            return is_chat(value)
        try:
            value = self._with_named_columns(value)
            return self._match(value) is not None or self._ranking(value, None) is not None
        except RecordError:
            return True

    def may_use(self, column: str, others: Iterable[str]) -> bool:
        named = (*self.named, *self._also_used)
        is_named = any(paths.first_step([column], name)[0] is not None or name.startswith("*") for name in named)
        is_known = plain_name(column) in _KNOWN_NAMES or column in option_columns(others)
        if not self._options.image_refusal:
            is_known = is_known or may_be_called(column, "images") or media.is_imagefolder_column(column)
        return self.needs_all_columns or is_named or (is_known and not self.unused.is_ignored(column))

    def __call__(self, value: dict[str, Any]) -> list[Record]:
        written, value = value, self._with_named_columns(value)
        match = self._match(value)
        if ranking := self._ranking(value, match):
            return self._ranked_records(ranking)
        if match is None:
            raise ShapeError("unknown_schema", "")
        image_keys = self._image_keys(value, match) if match.media or "images" in match.keys else ()
        values = {field: value[key] for field, key in match.keys.items()}
        fields = Fields(
            values, match.keys, match.mapped, value, self._read_messages, self.unused, self._ledger, self._options
        )
        if match.prompt_keys:
            self._fill_prompt(fields, value, match, image_keys)
        if match.option_columns and (options := options_in_columns(value, match.option_columns)):
            values["choices"], fields.taken = options, match.option_columns
        records = match.schema.read(fields) if self._options.kind == "sft" else self._preference(match, fields)
        if type(written) is Translation:
            records[0].parallel = Parallel(written.languages)
        if values or match.metadata or self._options.system is not None or records[0].kind == "parallel":
            add_common_fields(records, fields, [value[key] for key in match.metadata])
        if image_keys or self._read_messages.has_seen_images:
            self._place_images(records, fields, image_keys)
        if values or (len(value) > len(match.keys) and not self._is_settled(value, match, records[0])):
            self._account_for_the_rest(written, match, fields, records[0])
        if match.weights or self._options.loss_weight is not None:
            self._weigh(records, written, match)
        self._ledger.schemas[fields.form or match.name] += len(records)
        for warning in match.warnings:
            self._ledger.warn(warning)
        return records

    def _image_keys(self, value: dict[str, Any], match: Match) -> Sequence[str]:
        """Without what they hold, the answer would be trained on a question that cannot be answered."""
        refusal, named = self._options.image_refusal, [match.keys["images"]] if "images" in match.keys else []
        held = self._media_keys(value, match)
        if match.name == "text" and refusal:
            return ()
        for key in held if match.name != "text" else ():
            if media.is_video_or_sound(key, value) and key not in match.prompt_keys.values():
                raise ShapeError("unsupported_content", f'"{key}" names a video or a sound, which is not supported.')
        keys = named or media.image_keys([key for key in held if not media.is_video_or_sound(key, value)])
        if refusal and (given := [key for key in keys if value[key] and key not in match.prompt_keys.values()]):
            raise ShapeError("unsupported_content", f'"{given[0]}" names an image. {refusal}')
        if refusal:
            return ()
        empty = [key for key in match.media if plain_name(key) in ALIASES["images"] and not media.is_filled(value[key])]
        pictures = {*named, *empty, *(key for key in held if not media.is_video_or_sound(key, value))}
        placeholders = self._matcher.prompt.in_order if self._matcher.prompt and match.prompt_keys else []
        in_prompt = [key for name in placeholders if (key := match.prompt_keys[name]) in pictures]
        if in_prompt and not any(media.is_filled(value[key]) for key in in_prompt):
            raise RecordError(INVALID_IMAGE, f'the prompt shows "{in_prompt[0]}", which is empty. Fill it in.')
        return in_prompt or keys or empty

    def _media_keys(self, value: dict[str, Any], match: Match) -> list[str]:
        """Those that hold an image, a video or a sound. Only a model that sees has any judged by its whole column."""
        held = [key for key in match.media if media.holds_media(key, value)]
        if self._options.image_refusal:
            return held
        filled = [key for key in match.media if media.is_filled(value[key])]
        held = held or [k for k in filled if media.is_imagefolder_column(k) and media.names_image_file(value[k])]
        held += [key for key in filled if key in self._options.image_columns and key not in held]
        for key in filled:
            media.note_column(key, key in held, self._ledger.evidence)
        return held

    def _place_images(self, records: list[Record], fields: Fields, keys: Sequence[str]) -> None:
        given = media.references_in(fields.whole[key] for key in keys)
        fields.values.pop("images", None)
        fields.taken = [*fields.taken, *keys]
        for record in records:
            if not (given or any(message.references for message in record.all_messages)):
                continue
            if self._options.image_refusal:
                raise RecordError("unsupported_content", f"a message has an image. {self._options.image_refusal}")
            if record.kind != "chat":
                raise ShapeError("unsupported_content", f'"{keys[0]}" names an image, and the record is no chat.')
            is_one_question = "messages" not in fields.names and len(record.messages) <= 3 and "prompt" in fields.names
            come_first = self._options.images_come_first or is_one_question
            record.messages = [replace(message) for message in record.messages]  # The chats of a tree share theirs.
            media.place_images(record, given, come_first, self._ledger.evidence)

    def _preference(self, match: Match, fields: Fields) -> list[Record]:
        unused = [key for key in match.other_keys if not self._is_spoken_for(key)]
        preferences.split_implicit_prompt(fields, unused)
        records = match.schema.read(fields)
        preferences.as_preference(records, fields, match.labels)
        return records

    def _ranking(self, value: dict[str, Any], match: Match | None) -> ranked.Ranking | None:
        """Plain SFT looks for one only in an object that has no answer otherwise, and needs scores to believe it."""
        is_sft = self._options.kind == "sft"
        has_answer = match and (match.name != "gemini" if is_sft else self._is_labelled(match))
        if has_answer or not self._matcher.columns.keys().isdisjoint(_ANSWERS):
            return None
        ranking = ranked.ranking_in(value, self.unused.is_ignored)
        if ranking is None or (is_sft and not ranking.scores) or None in ranking.answers[:1]:
            return None
        asked = self._matcher.match((*ranking.rest, "chosen"))
        return ranking if asked and (asked.prompt_keys or asked.keys.keys() & preferences.PROMPTS) else None

    def _is_labelled(self, match: Match) -> bool:
        has_label = "desirable" in match.mapped or len(match.labels) > len(match.weights)
        return self._options.kind == "labelled" and has_label

    def _ranked_records(self, ranking: ranked.Ranking) -> list[Record]:
        if not ranking.scores:
            if judge := ranked.other_judge(ranking, self._is_spoken_for):
                ignore = as_yaml([*(self._options.ignore or ()), judge])
                raise RecordError(
                    "invalid_field",
                    f'"{judge}" may rank the answers in "{ranking.key}". Make chosen and rejected of them with a '
                    f"transform, or if the best is first, set ignore: {ignore}.",
                )
            self._ledger.warn(f'the answers in "{ranking.key}" have no scores, so the first is taken for the best.')
        return [record for pair in ranked.as_pairs(ranking, self._options.kind, self.unused) for record in self(pair)]

    def _is_spoken_for(self, path: str) -> bool:
        return self.unused.is_ignored(path) or plain_name(path) in self._also_used_names

    def _weigh(self, records: list[Record], value: dict[str, Any], match: Match) -> None:
        for name in match.weights:
            if not self._is_spoken_for(name):
                weights.note_unnamed(name, value.get(name), self._ledger.evidence)
        what, given = "loss_weight", 1 if self._options.loss_weight is None else self._options.loss_weight
        if (column := self._weight_column) is not None:
            key = paths.find_key(value, column)
            what, given = f'"{column}"', paths.value_at(value, column) if key is None else value[key]
        weight = weights.stated_weight(what, given)
        if not weight:
            raise RecordError(labels.UNDESIRABLE, f"{what} is 0, so nothing of it is trained.")
        for record in records:
            record.loss_weight = weight

    def _with_named_columns(self, value: dict[str, Any]) -> dict[str, Any]:
        """Each path that the settings name becomes a column, and so does an answer that is made of several."""
        if "replies" in value and is_message(value):
            return {"prompt": value}  # The root of a tree.
        if self._paths:
            found = {path: paths.value_at(value, path) for path in self._paths if paths.find_key(value, path) is None}
            value = value | {path: item for path, item in found.items() if item is not None}
        if self._answer_parts:
            keys = [key for name in self._answer_parts if (key := paths.find_key(value, name))]
            answer = {key.rpartition(".")[2] if key in self._paths else key: structure_in(value[key]) for key in keys}
            value = {key: item for key, item in value.items() if key not in keys or key in self._matcher.placeholders}
            if answer:
                value[self._matcher.columns["completion"]] = answer
        return value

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

    def _fill_prompt(self, fields: Fields, value: dict[str, Any], match: Match, image_keys: Sequence[str]) -> None:
        assert self._matcher.prompt is not None
        texts = {
            name: media.TYPED_MARK * len(media.references_in([value[key]]))
            if key in image_keys
            else lines_or_json(value[key], key)
            for name, key in match.prompt_keys.items()
        }
        fields.values["prompt"] = self._matcher.prompt.fill(texts)
        fields.names = fields.names | {"prompt": "prompt"}
        if fields.names.get("choices") in match.prompt_keys.values():
            del fields.values["choices"]

    def _is_settled(self, value: dict[str, Any], match: Match, record: Record) -> bool:
        """Whether its other fields can tell nothing new, as holds for nearly all records after the first."""
        has_nulls = len(value) > len(match.keys) + len(match.other_keys)
        if match.labels or has_nulls or not self.unused.are_settled(match.other_keys):
            return False
        for key in unused_content.possible_evidence(tuple(match.other_keys), record.kind):
            if self._is_evidence(key, value[key], record):
                return False
        return True

    def _is_news(self, path: str, item: Any, record: Record) -> bool:
        return not self.unused.are_settled([path]) or self._is_evidence(path, item, record)

    def _is_evidence(self, path: str, item: Any, record: Record) -> bool:
        if type(item) is Unread or not unused_content.is_evidence(path, item, record):
            return False
        return not self._is_spoken_for(path)

    def _account_for_the_rest(self, written: dict[str, Any], match: Match, fields: Fields, record: Record) -> None:
        value = fields.whole
        used = {*match.prompt_keys.values(), *fields.taken, *self._check_labels(match, fields, record)}
        left_over = [name for field in fields.values if (name := fields.names.get(field)) in value]
        nulls = [key for key, item in value.items() if item is None and plain_name(key) not in _KNOWN_NAMES]
        for key in (*match.other_keys, *left_over, *nulls):
            if key in used or not self._is_news(key, value[key], record):
                continue
            if plain_name(key) in self._also_used_names:
                self.unused.settle(key)
                continue
            steps = (paths.first_step([key], path) for path in (*self._paths, *self._also_used))
            inside = [rest for root, rest in steps if root and rest]
            for path, item in paths.beside(value[key], inside, key) if inside else [(key, value[key])]:
                if not inside or self._is_news(path, item, record):
                    self._note_unused(path, item, partial(self.advise, path, written, match), match, record)

    def _check_labels(self, match: Match, fields: Fields, record: Record) -> list[str]:
        """Returns the keys that were read as labels."""
        verdicts: dict[str, bool | None] = {}
        if "desirable" in fields.values:
            key = fields.names["desirable"]
            verdicts[key] = labels.stated_label(key, fields.values.pop("desirable"))
        for key in match.labels:
            if key in self._options.class_labels or plain_name(key) in self._no_labels or key in fields.taken:
                continue
            if record.kind == "text" or (record.kind == "tokens" and plain_name(key) != "desirable"):
                continue
            answer = record.messages[-1].content if record.messages else ""
            labels.note_label(key, fields.whole[key], answer, self._ledger.evidence)
            verdicts[key] = labels.record_label(key, fields.whole[key])
        for key, is_good in verdicts.items():
            if is_good is False:
                ignore = as_yaml([*(self._options.ignore or ()), key])
                remedy = "" if "desirable" in match.mapped else f" If it means something else, set ignore: {ignore}."
                raise RecordError(labels.UNDESIRABLE, f'"{key}" marks it as bad.{remedy}')
        return [key for key, is_good in verdicts.items() if is_good] + list(self._options.class_labels)

    def _note_unused(
        self, path: str, item: Any, advise: Callable[[], list[Advice]], match: Match, record: Record
    ) -> None:
        is_evidence = self._is_evidence(path, item, record)
        item = item.example if isinstance(item, Unread) else item
        is_named_so = match.name == "preference" and _OTHER_ANSWER.search(plain_name(path))
        is_other_answer = is_named_so or path == match.keys.get("rejected")
        is_plain = is_other_answer or is_row_number(path, item) or self.unused.is_ignored(path)
        if is_plain or (is_metadata(path.rpartition(".")[2]) and not is_evidence):
            self.unused.note(path, item)
        elif not unused_content.is_description(path, item, record) and _repeats(item, record):
            self.unused.note_repeat(path, item)
        else:
            self.unused.note(path, item, advise, is_evidence)
            if is_evidence:
                self._note_evidence(path, item, match, record)

    def _note_evidence(self, path: str, item: Any, match: Match, record: Record) -> None:
        trusts_names = not match.mapped if record.kind == "text" else match.schema.takes_prompt
        trusts_names = trusts_names and not match.prompt_keys
        unused_content.note_field(path, item, record, trusts_names, self._ledger.evidence)
        if trusts_names and match.schema.needs == {"input", "completion"} and "system" not in match.keys:
            unused_content.note_task(path, item, self._ledger.evidence)


def _repeats(value: Any, record: Record) -> bool:
    """Whether a field only says again what the record has: one of its messages, or all of them in a template."""
    texts = {message.content.strip() for message in record.messages}
    if isinstance(value, str) and record.kind == "chat" and len(texts) > 1:
        lines = (line.strip() for text in texts for line in text.split("\n"))
        if all(line in value for line in lines):
            return True
    asked = "\n".join(message.content for message in record.messages if not message.train)
    return all(
        isinstance(leaf, str) and (leaf.strip() in texts or leaf in ROLES or (" " in leaf and leaf.strip() in asked))
        for leaf in leaves(value)
    )
