"""Schemas: which fields make which records.

To add one, write a function from `Fields` to records and list it in `SCHEMAS`. New column names go in `config.fields`.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest import languages
from sft_core.stages.ingest.schemas import choices, glaive, rendered
from sft_core.stages.ingest.schemas.fields import Fields, listed_messages, read_answer, read_context, rendered_chat
from sft_core.stages.ingest.schemas.labels import truth_of
from sft_core.stages.ingest.schemas.messages import is_chat, is_message
from sft_core.stages.ingest.schemas.token_rows import marked_tokens
from sft_core.stages.ingest.values import (
    MAX_DEPTH,
    ShapeError,
    lines_of,
    structure_in,
    structure_of,
    text_of,
    too_deep,
)


def _messages(fields: Fields) -> list[Record]:
    messages = listed_messages(fields)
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
    context = read_context(fields)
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
        chat = _unrendered(read_context(fields) + chat, fields)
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
    context = [message.as_context() for message in read_context(fields)]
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
