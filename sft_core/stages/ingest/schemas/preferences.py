"""Makes a pair or a labelled answer of the chat that a schema has read, for a dataset of that kind.

Either way the chat's history becomes context, and only what follows it is scored.
"""

import os
from itertools import takewhile
from typing import Any

from sft_core.data.advice import as_yaml
from sft_core.data.records import EQUAL_ANSWERS, Message, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas import rendered
from sft_core.stages.ingest.schemas.fields import PROMPT_FIELDS, Fields, read_answer, rendered_chat
from sft_core.stages.ingest.schemas.labels import stated_label, verdict_of
from sft_core.stages.ingest.schemas.unused import is_metadata, may_be_content
from sft_core.stages.ingest.values import ShapeError, plain_name

_LABELS = ("desirable", "kto_tag", "label", "correct", "is_correct")
PROMPTS = frozenset((*PROMPT_FIELDS, "messages", "contents", "history"))


def split_implicit_prompt(fields: Fields, unused: list[str]) -> None:
    """TRL's two texts that open with their prompt. It ends with their last common line, or else their last word."""
    values = fields.values
    texts: list[Any] = [values.get("chosen"), values.get("rejected")]
    if not (all(type(text) is str for text in texts) and PROMPTS.isdisjoint(values)):
        return
    if fields.holds_messages("chosen") or any(rendered_chat(fields, field) for field in ("chosen", "rejected")):
        return
    for key in unused:
        if isinstance(fields.whole[key], str) and not is_metadata(key) and may_be_content(fields.whole[key]):
            remedy = f"If both answers open with it, set ignore: {as_yaml([*(fields.options.ignore or ()), key])}."
            raise ShapeError("missing_field", f'it has no prompt, and "{key}" is not used. {remedy}')
    if texts[0] == texts[1]:
        raise RecordError(EQUAL_ANSWERS, "the chosen and the rejected text are the same.")
    shared = os.path.commonprefix([text.rstrip() for text in texts])
    if not shared.endswith("\n") and all(text[len(shared) : len(shared) + 1] == "\n" for text in texts):
        shared += "\n"
    unspaced = 0 if shared.isascii() else len(shared)  # Chinese has no spaces.
    end = next((found for mark in "\n " if (found := shared.rfind(mark)) > 0), unspaced)
    values |= {"prompt": shared[:end].rstrip(), "chosen": texts[0][end:].lstrip(), "rejected": texts[1][end:].lstrip()}
    fields.names = fields.names | {"prompt": fields.names["chosen"]}


def as_preference(records: list[Record], fields: Fields, labels: list[str]) -> None:
    """`labels` are the keys that are called like one."""
    kind, record, labels = fields.options.kind, records[0], _label_keys(fields, labels)
    if record.kind != "chat":
        what = {"text": "a plain text", "parallel": "parallel text", "tokens": "a row of token ids"}[record.kind]
        raise ShapeError("missing_field", f"it is {what}, and kind: {kind} needs a prompt and its answer as text.")
    if len(records) == 1 and "rejected" in fields.values:
        _as_pair(record, fields)
    elif len(records) == 1 and kind == "labelled" and labels:
        record.desirable = _take_label(fields, labels)
        start = _answer_start(record.messages, fields)
        record.messages[:start] = [message.as_context() for message in record.messages[:start]]
    elif kind == "pairs":
        other = " Its label says whether its one answer is good, which suits kind: labelled." * bool(labels)
        remedy = other or " If a column holds one, name it, as in columns: {rejected: NAME}."
        raise ShapeError("missing_field", f"it has no rejected answer, which kind: pairs needs.{remedy}")
    else:
        problem = "it has neither a label nor a rejected answer, and kind: labelled needs one."
        raise ShapeError("missing_field", f"{problem} If a column holds one, name it: columns: {{desirable: NAME}}.")


def _label_keys(fields: Fields, keys: list[str]) -> list[str]:
    """Those that can say whether an answer is good, the surest first. A weight only says whether it is trained."""
    if "desirable" in fields.values:
        return [fields.names["desirable"]]
    return [key for name in _LABELS for key in keys if plain_name(key) == name and fields.whole[key] != ""]


def _take_label(fields: Fields, keys: list[str]) -> bool:
    verdicts = {key: verdict for key in keys if (verdict := verdict_of(fields.whole[key])) is not None}
    if len(set(verdicts.values())) > 1:
        names = " and ".join(f'"{key}"' for key in verdicts)
        raise RecordError("invalid_field", f"{names} disagree. Name the label, as in columns: {{desirable: NAME}}.")
    key = next(iter(verdicts or keys))
    fields.values.pop("desirable", None)
    fields.taken = [*fields.taken, *verdicts]
    return stated_label(key, fields.whole[key])


def _answer_start(chat: list[Message], fields: Fields) -> int:
    """An answer in a field of its own may have several messages. That of a whole chat is its last."""
    if fields.answer_messages:
        return len(chat) - fields.answer_messages
    return max((index for index, message in enumerate(chat) if message.role == "assistant"), default=len(chat))


def _as_pair(record: Record, fields: Fields) -> None:
    chosen = record.messages
    rejected = _rejected_chat(chosen[: _answer_start(chosen, fields)], fields)
    shared = _shared_history(chosen, rejected)
    for name, answer in (("chosen", chosen[shared:]), ("rejected", rejected[shared:])):
        if all(message.role != "assistant" for message in answer):
            raise RecordError("no_answer", f"its {name} side has no answer. Add one, or remove the record.")
    if not chosen[shared].role == rejected[shared].role == "assistant":
        detail = f"its sides differ in message {shared + 1}, which is no answer. Give both the same prompt."
        raise RecordError("different_prompts", detail)
    if not (chosen[shared].train and rejected[shared].train):
        raise RecordError("no_answer", "one of its answers is marked as not to be trained, and a pair needs both.")
    record.messages = [*(message.as_context() for message in chosen[:shared]), *chosen[shared:]]
    record.rejected = rejected[shared:]
    weights = {message.weight for message in record.rejected} - {1, *(message.weight for message in chosen[shared:])}
    if weights and fields.options.kind == "pairs":
        detail = "its rejected answer has a weight of its own, and a pair has only one. Put it on the chosen answer."
        raise RecordError("invalid_field", detail)


def _shared_history(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages it has. Sides that agree in every answer keep their last, and cleaning finds them equal."""
    shared = len(list(takewhile(bool, map(_is_same, chosen, rejected))))
    if all(message.role != "assistant" for message in chosen[shared:] + rejected[shared:]):
        return max((index for index in range(shared) if chosen[index].role == "assistant"), default=shared)
    return shared


def _rejected_chat(history: list[Message], fields: Fields) -> list[Message]:
    """It is a whole chat, or another answer after this history. It is read in the way that the chosen side was."""
    name, transcript = fields.names["rejected"], None
    if fields.is_transcript or not any(message.content for message in history):
        transcript = rendered_chat(fields, "rejected")
        if fields.is_transcript != bool(transcript) and not fields.holds_messages("rejected"):
            detail = f'only one of "{name}" and the chosen side is a transcript with an answer. Fill in the other.'
            raise RecordError("no_answer", detail)
    if transcript:
        del fields.values["rejected"]
        return transcript
    answer = read_answer(fields, "rejected")
    if answer and not fields.answer_messages:
        has_system = answer[0].role == "system" or not history or history[0].role != "system"
        return answer if has_system else [history[0], *answer]
    if fields.rendered_prompt and len(answer) == 1 and not answer[0].extra:
        return rendered.read_exchange(fields.rendered_prompt, answer[0].content) or history + answer
    return history + answer


def _is_same(first: Message, second: Message) -> bool:
    one, other = ((m.role, m.content.strip(), m.extra, list(m.references)) for m in (first, second))
    return one == other
