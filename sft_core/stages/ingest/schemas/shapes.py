"""Schemas: which fields make which records.

To add one, write a function from `Fields` to records and list it in `SCHEMAS`. New column names go in `config.fields`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest import languages
from sft_core.stages.ingest.schemas import choices, glaive, rendered
from sft_core.stages.ingest.schemas.labels import truth_of
from sft_core.stages.ingest.schemas.messages import MessageReader, is_chat, is_json_answer, is_message
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.token_rows import marked_tokens
from sft_core.stages.ingest.schemas.unused import UnusedFields
from sft_core.stages.ingest.values import (
    MAX_DEPTH,
    ShapeError,
    holds_objects,
    json_of,
    lines_of,
    lines_or_json,
    structure_in,
    structure_of,
    text_of,
    too_deep,
)

PROMPT_FIELDS = ("prompt", "question", "input", "context")
"""The parts of a user turn, in their order."""
_ONE_TEXT = ("completion", "chosen", "rejected", "summary", "text", "src", "trg")
_ITEMS_OF_A_RESPONSE = ("function_call", "reasoning", "message")
_CLOSES_MESSAGES = re.compile(r"\}\s{0,20}\]\s{0,20}\w")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


@dataclass(slots=True)
class Fields:
    """The fields of one object. Those that a schema does not take are unused."""

    values: dict[str, Any]
    names: dict[str, str]
    """The file's own name for each. All objects with the same keys share this."""
    mapped: set[str]
    """Those that the user named."""
    whole: dict[str, Any]
    """The object."""
    read_messages: MessageReader
    unused: UnusedFields
    ledger: Ledger
    options: MapOptions
    taken: Sequence[str] = ()
    """Keys of the object that are no field, and were used."""
    form: str | None = None
    """For reports, where the values show more than the schema's name does."""
    answer_messages: int = 0
    """How many the answer has, if it came apart from its prompt."""
    rendered_prompt: str | None = None
    """The prompt as it was written, if a template had rendered it."""
    is_transcript: bool = False
    """Whether the chosen side was a whole chat in one text."""

    def text(self, field: str) -> str:
        """A list is one item a line, but an answer that is a list may as well be several to choose from."""
        value, name = self.values.pop(field), self.names[field]
        is_ambiguous = field in _ONE_TEXT and field not in self.mapped
        if is_ambiguous and isinstance(value, list):
            raise ShapeError("invalid_field", f'"{name}" is a list, and must be text.')
        is_data = field in ("input", "context") or (field in ("prompt", "completion") and field in self.mapped)
        return lines_or_json(value, name) if is_data else lines_of(value, name)

    def messages(self, field: str) -> list[Message]:
        value = self.values.pop(field)
        return self.read_messages([value] if type(value) is dict and is_message(value) else value, self.names[field])

    def holds_messages(self, field: str) -> bool:
        """As a list, or as a cell that spells one. An answer that spells a whole chat is meant as text."""
        value = self.values.get(field)
        if not isinstance(value, str):
            if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
                return is_message(value)
            may_be_data = field in ("completion", "input")  # Which is written as JSON.
            return not may_be_data or any(is_message(i) or i.get("type") in _ITEMS_OF_A_RESPONSE for i in value)
        written = structure_in(value)
        if written is value and self.options.pretemplated is not False and _is_broken_chat(value):
            problem = f'"{self.names[field]}" opens like a list of messages, but is no valid one.'
            raise RecordError("invalid_field", f"{problem} Fix it, or if it is text, set pretemplated: false.")
        if field == "completion":
            return is_chat(written) and all(message.get("role") in ("assistant", "tool") for message in written)
        return is_chat(written)


def _is_broken_chat(text: str) -> bool:
    """A whole list with more after it is a text about that list."""
    return _OPENS_MESSAGES.match(text) is not None and not _CLOSES_MESSAGES.search(text)


def _messages(fields: Fields) -> list[Record]:
    messages = _listed_messages(fields)
    if "completion" in fields.values and messages and messages[-1].role != "assistant":
        messages += read_answer(fields, "completion")
    elif len(messages) > 1 and messages[-1].role != "assistant" and _answers_as_system(messages):
        raise ShapeError("unknown_role", 'its answers have the role "system".')
    return [Record("chat", messages)]


def _answers_as_system(messages: list[Message]) -> bool:
    """As in task-oriented dialogues, where the system is the assistant."""
    roles = [message.role for message in messages]
    return "assistant" not in roles and ("user", "system") in pairwise(roles)


def _gemini(fields: Fields) -> list[Record]:
    return [Record("chat", fields.messages("contents"))]


def _instruction(fields: Fields) -> list[Record]:
    only_last_is_answer = fields.holds_messages("prompt")
    context = _context(fields)
    if only_last_is_answer:
        context = [message.as_context() for message in context]
    if "choices" in fields.values and context and context[-1].role == "user":
        _add_options(context[-1], fields)
    return [Record("chat", _unrendered(context + read_answer(fields, "completion"), fields))]


def _add_options(question: Message, fields: Fields) -> None:
    written = fields.values["choices"]
    if options := written if isinstance(written, choices.Options) else choices.options_in(written):
        del fields.values["choices"]
        answer, evidence = fields.values["completion"], fields.ledger.evidence
        if not choices.are_listed_in(question.content, options, answer):
            question.content += "\n" + choices.listed(options, answer, fields.options.options_from_one, evidence)
    elif "choices" in fields.mapped or (isinstance(written, str) and structure_in(written) is written):
        text = fields.text("choices")
        question.content += "" if text in question.content else "\n" + text


def _unrendered(chat: list[Message], fields: Fields) -> list[Message]:
    """For a prompt that a template has rendered up to its answer."""
    if len(chat) != 2 or fields.options.pretemplated is False or fields.options.prompt or chat[1].extra:
        return chat
    if turns := rendered.read_exchange(chat[0].content, chat[1].content):
        fields.rendered_prompt = chat[0].content
    return turns or chat


def _preference(fields: Fields) -> list[Record]:
    """`chosen` is an answer to the prompt, or a whole chat."""
    if chat := rendered_chat(fields, "chosen"):
        del fields.values["chosen"]
        fields.is_transcript = True
    chat = chat or read_answer(fields, "chosen")
    if fields.answer_messages or not any(message.role == "user" for message in chat):
        chat = _unrendered(_context(fields) + chat, fields)
    if fields.options.kind == "sft":
        chat[:-1] = [message.as_context() for message in chat[:-1]]
    return [Record("chat", chat)]


def _openai_preference(fields: Fields) -> list[Record]:
    request, name = dict(structure_of(fields.values.pop("input"), "input", dict)), fields.names["input"]
    for field in ("messages", "tools"):
        if request.get(field) is not None:
            fields.values[field] = request.pop(field)
            fields.names = fields.names | {field: f"{name}.{field}"}
    for key, value in request.items():
        fields.unused.note(f"{name}.{key}", value)
    context = [message.as_context() for message in _context(fields)]
    return [Record("chat", context + read_answer(fields, "preferred_output"))]


def _summary(fields: Fields) -> list[Record]:
    texts = [fields.text("prompt") if "prompt" in fields.values else "Summarize this dialogue:"]
    if "dialogue" in fields.values:
        texts.append(fields.text("dialogue"))
    return [Record("chat", [Message("user", "\n".join(filter(None, texts))), *read_answer(fields, "summary")])]


def _parallel(fields: Fields) -> list[Record]:
    is_translation = fields.mapped & {"src", "trg"} or fields.options.src_lang or fields.options.trg_lang
    if not is_translation and all(isinstance(fields.values[side], list) for side in ("src", "trg")):
        return _ernie(fields)
    return [Record("parallel", [Message("user", fields.text("src")), Message("assistant", fields.text("trg"), True)])]


def _ernie(fields: Fields) -> list[Record]:
    """A list of questions and a list of answers. A label of 0 makes an answer context."""
    questions, answers = ([text_of(text, name) for text in fields.values.pop(name)] for name in ("src", "trg"))
    labels = None if fields.unused.is_ignored("label") else fields.whole.get("label")
    labels = labels if isinstance(labels, list) else None
    fields.form, fields.taken = "ernie", ["label"] if labels else []
    if labels is None:
        names = fields.names["src"], fields.names["trg"]
        languages.note_turns("\n".join(questions), "\n".join(answers), names, fields.ledger.evidence)
    if len(answers) != len(questions) or len(labels or answers) != len(answers):
        raise ShapeError("invalid_field", "its lists of questions, answers and labels differ in length.")
    messages = []
    for question, answer, label in zip(questions, answers, labels or [1] * len(answers), strict=True):
        messages += [Message("user", question), Message("assistant", answer, truth_of(label) is not False)]
    return [Record("chat", messages)]


def _glaive(fields: Fields) -> list[Record]:
    if is_chat(structure_in(fields.values["chat"])):
        return [Record("chat", fields.messages("chat"))]
    found = rendered.read_chat(fields.values.pop("chat"))
    assert found
    messages = [glaive.with_calls(turn, fields.unused) for turn in found.turns]
    if messages[0].role == "system":
        fields.values["system"] = messages.pop(0).content
        fields.names = {"system": "system"} | fields.names
    if isinstance(fields.values.get("system"), str):
        fields.values["system"], tools = glaive.system_and_tools(fields.values["system"])
        if tools:
            fields.values["tools"], fields.names = tools, {"tools": fields.names["system"]} | fields.names
    return [Record("chat", messages)]


def _personachat(fields: Fields) -> list[Record]:
    """The persona is the system prompt. The last of the candidates is the true answer, and the others are wrong."""
    values = fields.values
    turn = structure_of(values.pop("utterances"), "utterances", list)[-1] if "utterances" in values else values
    is_whole_chat = turn is not values
    history, candidates = (structure_of(turn.get(name), name, list) for name in ("history", "candidates"))
    texts = [text_of(text, "history") for text in [*history, *candidates[-1:]]]
    messages = [Message("system", lines_of(structure_in(values.pop("personality")), "personality"))]
    for left, text in zip(range(len(texts), 0, -1), texts, strict=True):
        is_answer = left % 2 == 1
        messages.append(Message("assistant" if is_answer else "user", text, is_answer and (is_whole_chat or left == 1)))
    for name in ("history", "candidates"):
        values.pop(name, None)
    return [Record("chat", messages)]


def _token_ids(fields: Fields) -> list[Record]:
    if any(weight != 1 for weight in structure_of(fields.values.pop("loss_weights", []), "loss_weights", list)):
        detail = "a row of ids cannot have a weight for each token. Build from its text, or set ignore: [loss_weights]."
        raise RecordError("unsupported_content", detail)
    names = [name for name in ("input_ids", "labels", "loss_mask", "attention_mask") if name in fields.values]
    return [Record("tokens", [], tokens=marked_tokens({name: fields.values.pop(name) for name in names}))]


def _text(fields: Fields) -> list[Record]:
    options, text = fields.options, fields.values["text"]
    if options.pretemplated is None and isinstance(text, str) and (found := rendered.read_chat(text)):
        fields.ledger.evidence.counts[rendered.TRANSCRIPTS] += found.may_be_prose
        if options.reads_transcripts or not found.may_be_prose:
            del fields.values["text"]
            fields.form = "rendered chat"
            return [Record("chat", found.turns)]
    return [Record("text", [Message("assistant", fields.text("text"), True)])]


def _tree(fields: Fields) -> list[Record]:
    """Open Assistant's: a chat for each path from the root. Paths share a group, and train each answer once."""
    root = structure_in(fields.values.pop("prompt"))
    paths = list(_paths(root, [], fields))
    group = paths[0][0].content
    records, trained = [], set[int]()
    for path in paths:
        messages = [message.as_context() if id(message) in trained else message for message in path]
        trained.update(map(id, path))
        if any(message.train for message in messages):
            records.append(Record("chat", messages, group=group))
        elif len(paths) > 1:
            fields.unused.note(f"{fields.names['prompt']}.replies (with no answer to train)", path[-1].content)
    return records or [Record("chat", paths[0], group=group)]


def _paths(node: dict[str, Any], before: list[Message], fields: Fields) -> Iterator[list[Message]]:
    if len(before) > MAX_DEPTH:
        raise too_deep()
    message = {key: value for key, value in node.items() if key != "replies"}
    path = before + fields.read_messages([message], fields.names["prompt"])
    is_withdrawn = truth_of(node.get("deleted")) or truth_of(node.get("review_result")) is False
    replies = [] if is_withdrawn else structure_of(node.get("replies") or [], "replies", list)
    if not replies:
        yield path
    for reply in replies:
        yield from _paths(structure_of(reply, "replies", dict), path, fields)


def _listed_messages(fields: Fields) -> list[Message]:
    """Bare texts, as in UltraChat, are questions and answers in turn."""
    value = fields.values["messages"] = structure_in(fields.values["messages"])
    first = value[0] if type(value) is list and value else None
    if type(first) is str and type(structure_in(first)) is str and (len(value) % 2 == 0 or "messages" in fields.mapped):
        turns = zip(cycle(("user", "assistant")), value, strict=False)
        fields.values["messages"] = [{"role": role, "content": text} for role, text in turns]
    elif type(first) is list and all(type(pair) is list and len(pair) == 2 for pair in value):
        fields.values["messages"] = [{"human": question, "assistant": answer} for question, answer in value]
    return fields.messages("messages")


def _context(fields: Fields) -> list[Message]:
    """All that comes before an answer."""
    if "messages" in fields.values and not {"prompt", "input"} & fields.mapped:
        return _listed_messages(fields)
    if fields.holds_messages("prompt"):
        return fields.messages("prompt")
    if fields.values.keys().isdisjoint(PROMPT_FIELDS) and isinstance(structure_in(fields.values.get("contents")), list):
        return fields.messages("contents")
    if "prompt" not in fields.values and fields.holds_messages("input"):
        return [message.as_context() for message in fields.messages("input")]
    texts: list[str] = []
    for field in PROMPT_FIELDS:
        text = fields.text(field) if field in fields.values else ""
        if text and not (field in ("question", "context") and any(text.strip() in other for other in texts)):
            texts.append(text)
    return [*_history(fields), Message("user", "\n".join(texts))]


def _history(fields: Fields) -> list[Message]:
    if "history" not in fields.values:
        return []
    history = structure_of(fields.values["history"], fields.names["history"], list)
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"human": question, "assistant": answer} for question, answer in history]
    fields.values["history"] = history
    return fields.messages("history")


def read_answer(fields: Fields, field: str) -> list[Message]:
    if fields.holds_messages(field):
        written, messages = fields.values[field], fields.messages(field)
        is_whole = any(message.role == "user" for message in messages) and not _continues(written, messages, fields)
        fields.answer_messages = 0 if is_whole else len(messages)
        return messages
    value, fields.answer_messages = fields.values[field], 1
    if type(value) is not str and (_is_data(value, fields.names[field]) or _is_mapped_whole(value, field, fields)):
        return [Message("assistant", json_of(fields.values.pop(field)), True)]
    return [Message("assistant", fields.text(field), True)]


def _is_mapped_whole(answer: Any, field: str, fields: Fields) -> bool:
    return field in fields.mapped and holds_objects(answer)


def _continues(written: Any, messages: list[Message], fields: Fields) -> bool:
    """TRL's explicit prompt is a list of messages. What answers it may have further turns of the user."""
    prompt = fields.whole.get(fields.names.get("prompt", ""))
    if fields.options.kind == "sft" or not (isinstance(prompt, list) and isinstance(written, list)):
        return False
    return messages[0].role == "assistant" and written[:1] != prompt[:1]


def _is_data(answer: Any, name: str) -> bool:
    """An answer that is to be written as JSON, and is no choice among several texts."""
    if isinstance(answer, list):
        return holds_objects(answer) and all(map(is_json_answer, answer)) if answer else "." not in name
    return is_json_answer(answer)


def rendered_chat(fields: Fields, field: str) -> list[Message] | None:
    """A whole chat in one string, as in Anthropic's HH data."""
    value = fields.values[field]
    found = rendered.read_chat(value) if fields.options.pretemplated is not False and isinstance(value, str) else None
    return None if found is None or (found.may_be_prose and "prompt" in fields.values) else found.turns


class Schema(NamedTuple):
    name: str
    """For reports. A {field} stands for the key that holds it."""
    needs: set[str]
    read: Callable[[Fields], list[Record]]
    takes_prompt: bool = False
    """Whether the `prompt` setting writes its user turn."""
    accepts: Callable[[dict[str, Any]], bool] | None = None
    """For a schema whose keys do not say enough: whether the values, by field, are its own."""


def _is_tree(values: dict[str, Any]) -> bool:
    root = structure_in(values["prompt"])
    return is_message(root) and ("replies" in root or root.get("role") == "prompter")


def _is_glaive(values: dict[str, Any]) -> bool:
    chat = structure_in(values["chat"])
    return bool(rendered.read_chat(chat)) if isinstance(chat, str) else is_chat(chat)


def _is_personachat(values: dict[str, Any]) -> bool:
    turns = structure_in(values["utterances"])
    return isinstance(turns, list) and bool(turns) and isinstance(turns[-1], dict) and "candidates" in turns[-1]


SCHEMAS = [
    Schema("preference", {"chosen"}, _preference, True),
    Schema("{messages}", {"messages"}, _messages),
    Schema("{prompt}/{completion}", {"prompt", "completion"}, _instruction, True),
    Schema("{input}/{completion}", {"input", "completion"}, _instruction, True),
    Schema("dialogue/summary", {"dialogue", "summary"}, _summary, True),
    Schema("parallel", {"src", "trg"}, _parallel),
    Schema("preference", {"input", "preferred_output"}, _openai_preference),
    Schema("token ids", {"input_ids", "labels"}, _token_ids),
    Schema("token ids", {"input_ids", "loss_mask"}, _token_ids),
    Schema("text", {"text"}, _text),
    Schema("token ids", {"input_ids"}, _token_ids),
    Schema("glaive", {"chat"}, _glaive, accepts=_is_glaive),
    Schema("personachat", {"personality", "utterances"}, _personachat, accepts=_is_personachat),
    Schema("personachat", {"personality", "history", "candidates"}, _personachat),
    Schema("gemini", {"contents"}, _gemini, accepts=lambda values: isinstance(structure_in(values["contents"]), list)),
    Schema("tree", {"prompt"}, _tree, accepts=_is_tree),
]
"""The first whose fields are all there is used."""
