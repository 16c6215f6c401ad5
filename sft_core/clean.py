"""The clean stage: strips unwanted strings, aligns parallel text and gives each record its identity."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import orjson
from xxhash import xxh3_64_digest, xxh3_128_digest

from sft_core.errors import RecordError
from sft_core.records import Ledger, Record

_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Cleaner:
    strip: Sequence[str]
    max_chars: int | None
    salt: str = ""
    """Tells apart parallel documents that are equal but get different prompts."""

    def __call__(self, records: list[Record], ledger: Ledger) -> list[Record]:
        kept = []
        for record in records:
            try:
                if record.kind == "chat":
                    self._chat(record, ledger)
                elif record.kind == "text":
                    self._text(record, ledger)
                else:
                    self._parallel(record)
                record.digest = self._digest(record)
                kept.append(record)
            except RecordError as error:
                ledger.reject(record.line, error)
        return kept

    def _chat(self, record: Record, ledger: Ledger) -> None:
        messages, last_answer, asked, unprompted = record.messages, -1, False, False
        for index, message in enumerate(messages):
            text = message.content = strip_all(message.content, self.strip)
            if message.extra and "reasoning_content" in message.extra:
                message.extra["reasoning_content"] = strip_all(message.extra["reasoning_content"], self.strip)
            blank = not text or text.isspace()
            if not message.train:
                # A system prompt can prompt an answer, but cannot stand in for a question that is there and empty.
                asked = not blank or (asked and not (index == 1 and message.role == "user"))
            elif blank and not (message.extra and "tool_calls" in message.extra):
                raise RecordError(
                    "empty_answer", f"the answer (message {index + 1}) is empty. Fill it in or remove it."
                )
            elif asked:
                last_answer = index
            else:
                message.train, unprompted = False, True
                ledger.drop_part(record.line, "unprompted_answer", f"nothing prompts message {index + 1}: not trained.")
        if last_answer < 0 and unprompted:
            raise RecordError("empty_prompt", "the prompt is empty or missing. Fill it in, or remove the record.")
        if last_answer < 0:
            raise RecordError("no_answer", "there is no answer to train on. A chat needs a prompt, then an answer.")
        if last_answer < len(messages) - 1:
            detail = f"the last {len(messages) - 1 - last_answer} message(s) come after the last trained answer."
            ledger.drop_part(record.line, "trailing_messages", detail)
            del messages[last_answer + 1 :]

    def _text(self, record: Record, ledger: Ledger) -> None:
        (message,) = record.messages
        text = strip_all(message.content, self.strip)
        if not text or text.isspace():
            raise RecordError("empty_text", "the text is empty.")
        if self.max_chars and len(text) > self.max_chars:
            ledger.drop_part(record.line, "max_chars", f"kept the first {self.max_chars} of {len(text)} characters.")
            # The role tells the encoder that this is not the text's true end, so it gets no EOS.
            text, message.role = text[: self.max_chars], "fragment"
        message.content = text

    def _parallel(self, record: Record) -> None:
        """Line by line, so that a line that becomes empty keeps its place."""
        src, trg = ([strip_all(line, self.strip) for line in _LINE_END.split(m.content)] for m in record.messages)
        if len(src) != len(trg):  # Perhaps only one side ends with a line break.
            for lines in (src, trg):
                while lines and not lines[-1].strip():
                    lines.pop()
        if len(src) != len(trg):
            detail = (
                f"src has {len(src)} lines and trg has {len(trg)}. Line n of one must translate line n of the other."
            )
            raise RecordError("unequal_lines", detail)
        used = [index for index, pair in enumerate(zip(src, trg, strict=True)) if pair[0].strip() or pair[1].strip()]
        if not used:
            raise RecordError("empty_text", "src and trg are empty.")
        for message, lines in zip(record.messages, (src, trg), strict=True):
            message.content = "\n".join(lines[: used[-1] + 1])

    def _digest(self, record: Record) -> bytes:
        """The hash of the content, then that of the group: a named column, else the user turns, else all the text."""
        messages = record.messages
        content = [(m.role, m.content, m.train, m.extra and _dump(m.extra)) for m in messages]
        group = record.group or [m.content for m in messages if m.role == "user"] or [m.content for m in messages]
        try:
            whole = orjson.dumps(
                (content, record.tools and _dump(record.tools), record.kind == "parallel" and self.salt)
            )
            return xxh3_128_digest(whole) + xxh3_64_digest(orjson.dumps(group))
        except orjson.JSONEncodeError:  # Readers pass bytes that are not UTF-8 on as lone surrogates.
            raise RecordError(
                "invalid_encoding",
                "the text is not valid Unicode. For a file in a legacy encoding, name it: --encoding cp1252, say.",
            ) from None


def strip_all(text: str, unwanted: Sequence[str]) -> str:
    """Remove strings until none is left, even those that a removal forms, in linear time."""
    for string in unwanted:
        if string in text:
            break
    else:
        return text
    for string in unwanted:
        text = text.replace(string, "")
    if not any(string in text for string in unwanted):
        return text
    kept: list[str] = []
    targets = [list(string) for string in unwanted]
    for character in text:
        kept.append(character)
        for target in targets:
            if character == target[-1] and kept[-len(target) :] == target:
                del kept[-len(target) :]
                break
    return "".join(kept)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # orjson refuses the huge integers that tool calls can hold.
