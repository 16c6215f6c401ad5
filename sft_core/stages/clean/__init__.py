"""The clean stage: strips unwanted strings, aligns parallel text and gives each record its identity."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import orjson
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from sft_core.config.recipe import TrainOn
from sft_core.data.advice import Advice
from sft_core.data.hashing import key_of
from sft_core.data.ledger import Ledger
from sft_core.data.records import EQUAL_ANSWERS, LINE_END, Message, Record
from sft_core.data.targets import folded
from sft_core.errors import RecordError
from sft_core.stages.base import RecordStage
from sft_core.stages.clean.leftovers import (
    Leftover,
    check_markers,
    leftover_warnings,
    note_leftovers,
    remove_leftovers,
    usual_leftovers,
)
from sft_core.stages.clean.stripping import stripped

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_INVALID_ENCODING = "invalid_encoding"
_BAD_BYTES = re.compile("[\udc80-\udcff]+")
_NOT_IN_CP1252 = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]")
_CLOSING = " \t\r\n.?!。？！"
_GREETING = re.compile(
    r"(?i)\W{0,3}(hi|hello|hey|good (morning|afternoon|evening)|hola|bonjour|hallo|ciao|olá"
    r"|привет|你好|您好|こんにちは)( there| again)?\W{0,3}"
)


@dataclass(frozen=True)
class Clean(RecordStage):
    name = "clean"
    expected_reasons = (EQUAL_ANSWERS,)

    strip: Sequence[str]
    max_chars: int | None = None
    prompt: str | None = None
    system: str | None = None
    src_lang: str | None = None
    trg_lang: str | None = None
    pretemplated: bool | None = None
    train_on: TrainOn = "all-turns"
    control_tokens: Sequence[str] = ()
    both_directions: bool | None = None
    leftovers: tuple[Leftover, ...] = ()
    """Learnt from the source."""

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            kept = []
            if self.pretemplated is None:
                note_leftovers(records, ledger)
            for record in records:
                try:
                    if self.leftovers:
                        remove_leftovers(record, self.leftovers, ledger)
                    if record.kind == "chat":
                        self._chat(record, ledger)
                        if record.rejected:
                            self._rejected(record, record.rejected, ledger)
                    elif record.kind == "text":
                        self._text(record, ledger)
                    elif record.kind == "parallel":
                        self._parallel(record, ledger)
                    record.digest = self._digest(record, ledger)
                    record.prefix_hashes = _prefix_hashes(record)
                    kept.append(record)
                except RecordError as error:
                    ledger.reject(record, error)
            yield kept

    def revised(self, totals: Ledger) -> Self:
        named = [*self.strip, *self.control_tokens]
        check_markers(totals, named)
        usual = usual_leftovers(totals, named)
        return self if usual == self.leftovers else replace(self, leftovers=usual)

    def warnings(self, totals: Ledger) -> Iterable[str]:
        yield from leftover_warnings(
            totals, self.strip, [*self.control_tokens, *(left.text for left in self.leftovers)]
        )
        if count := totals.counts[_INVALID_ENCODING]:
            yield f"{count:,} record(s) are not valid Unicode. Name the file's own, as in encoding: cp1252."

    def _chat(self, record: Record, ledger: Ledger) -> None:
        messages = record.messages
        # With nothing but answers, a chat is a text to learn from in the template's layout.
        is_prompted = self.train_on == "everything" and all(message.role != "user" for message in messages)
        last_answer, has_unprompted_answer = -1, False
        for index, message in enumerate(messages):
            self._strip(message, ledger)
            is_blank = not message.content or message.content.isspace()
            if not message.train:
                # A system prompt can prompt an answer, but cannot stand in for a question that is there and empty.
                if not is_blank or (index == 1 and message.role == "user"):
                    is_prompted = not is_blank
            elif is_blank and not message.calls_tools:
                detail = f"the answer (message {index + 1}) is empty. Fill it in or remove it."
                raise RecordError("empty_answer", detail)
            elif is_prompted:
                last_answer = index
            else:
                message.train, has_unprompted_answer = False, True
                ledger.drop_part(record, "unprompted_answer", f"nothing prompts message {index + 1}: not trained.")
        if last_answer < 0 or (has_unprompted_answer and record.rejected):
            raise _nothing_to_train(has_unprompted_answer)
        if trailing := len(messages) - 1 - last_answer:
            detail = f"the last {trailing} message(s) come after the last trained answer."
            ledger.drop_part(record, "trailing_messages", detail)
            del messages[last_answer + 1 :]

    def _rejected(self, record: Record, rejected: list[Message], ledger: Ledger) -> None:
        for message in rejected:
            self._strip(message, ledger)
            if message.train and not (message.content.strip() or message.calls_tools):
                raise RecordError("empty_answer", "the rejected answer is empty. Fill it in, or remove the record.")
        if trailing := next(count for count, message in enumerate(reversed(rejected)) if message.train):
            ledger.drop_part(record, "trailing_messages", f"{trailing} message(s) come after the rejected answer.")
            del rejected[-trailing:]
        chosen, other = ([(m.role, m.content, m.extra) for m in answer] for answer in record.answers)
        if chosen == other:
            raise RecordError(EQUAL_ANSWERS, "the chosen and the rejected answer are the same.")

    def _strip(self, message: Message, ledger: Ledger) -> None:
        if message.spans:
            message.spans = [(stripped(piece, self.strip, ledger), train) for piece, train in message.spans]
            message.content = "".join(piece for piece, _ in message.spans)
        message.content = stripped(message.content, self.strip, ledger)
        if (extra := message.extra) and "reasoning_content" in extra:
            extra["reasoning_content"] = stripped(extra["reasoning_content"], self.strip, ledger)

    def _text(self, record: Record, ledger: Ledger) -> None:
        (message,) = record.messages
        if self.pretemplated:
            text = stripped(message.content, [string for string in self.strip if not _TAG.fullmatch(string)], ledger)
        else:
            text = stripped(message.content, self.strip, ledger)
        if not text or text.isspace():
            raise RecordError("empty_text", "the text is empty.")
        if self.max_chars and len(text) > self.max_chars:
            ledger.drop_part(record, "max_chars", f"kept the first {self.max_chars} of {len(text)} characters.")
            text, record.is_cut_short = text[: self.max_chars], True
        message.content = text

    def _parallel(self, record: Record, ledger: Ledger) -> None:
        src, trg = (self._lines(message, ledger) for message in record.messages)
        if len(src) != len(trg):  # Perhaps only one side ends with a line break.
            for lines in (src, trg):
                while lines and not lines[-1].strip():
                    lines.pop()
        if len(src) != len(trg):
            counts = f"src has {len(src)} lines and trg has {len(trg)}."
            raise RecordError(
                "unequal_lines", f"{counts} To pair the lines that translate each other, set realign: true."
            )
        used = [index for index, pair in enumerate(zip(src, trg, strict=True)) if "".join(pair).strip()]
        if not used:
            raise RecordError("empty_text", "src and trg are empty.")
        for message, lines in zip(record.messages, (src, trg), strict=True):
            message.content = "\n".join(lines[: used[-1] + 1])

    def _lines(self, message: Message, ledger: Ledger) -> list[str]:
        """Stripped line by line, so that a line that becomes empty keeps its place."""
        return [stripped(line, self.strip, ledger) for line in LINE_END.split(message.content)]

    @cached_property
    def _prompt_key(self) -> str:
        """Tells apart parallel documents that are equal but get different prompts."""
        key = key_of(self.prompt, self.system, self.src_lang, self.trg_lang)
        return key_of(key, "both directions") if self.both_directions else key

    def _digest(self, record: Record, ledger: Ledger) -> bytes:
        """The hashes of the content, the group and the user turns. With no such turn, all the text stands for them.

        Sides and samples follow from the first two, so what they hash can never change. A weight is no content.
        """
        messages = record.messages
        if record.kind == "text":
            content: object = [("fragment" if record.is_cut_short else "text", messages[0].content, True, None)]
        else:
            content = record.tokens or _content(messages)
        if record.is_preference:
            content = content, _content(record.rejected or []), record.desirable
        prompt: object = record.kind == "parallel" and self._prompt_key
        if record.parallel.languages or record.template_kwargs:
            prompt = [prompt, record.parallel.languages, _dump(record.template_kwargs)]
        try:
            whole = orjson.dumps((content, record.tools and _dump(record.tools), prompt))
            asked = _asked(record)
            group = orjson.dumps(record.group or asked)
            return xxh3_128_digest(whole) + xxh3_64_digest(group) + xxh3_64_digest(_loosely(asked))
        except orjson.JSONEncodeError:  # Readers pass bytes that are not UTF-8 on as lone surrogates.
            raise _invalid_encoding(record, ledger) from None


def _invalid_encoding(record: Record, ledger: Ledger) -> RecordError:
    """Accents stand alone among Latin letters, and the bytes of other scripts come in runs."""
    ledger.counts[_INVALID_ENCODING] += 1
    detail = "the text is not valid Unicode. Name a legacy encoding with --encoding."
    runs = [run for message in record.all_messages for run in _BAD_BYTES.findall(message.content)]
    if runs and max(map(len, runs)) <= 2 and not _NOT_IN_CP1252.search("".join(runs)):
        advice = Advice("If the file comes from Windows in a Western language", {"encoding": "cp1252"})
        ledger.advice[detail := f"{detail} {advice}"] = [advice]
    else:
        detail += " It may be gbk, shift_jis or cp1251."
    return RecordError(_INVALID_ENCODING, detail)


def _content(messages: list[Message]) -> list[object]:
    return [(m.role, m.spans or m.content, m.train, m.extra and _dump(m.extra)) for m in messages]


def _asked(record: Record) -> list[str]:
    messages = record.history if record.is_preference else record.messages
    if record.parallel.as_read:
        return [record.parallel.as_read[0]]
    return [m.content for m in messages if m.role == "user"] or [m.content for m in messages]


def _loosely(turns: list[str]) -> bytes:
    """The same for turns that differ only in case, spacing or a closing mark."""
    return b"\0".join([folded(turn.rstrip(_CLOSING)) for turn in turns])


def _prefix_hashes(record: Record) -> list[int]:
    """Weights, reasoning and the ids of calls may differ between two exports of one chat, and are left out."""
    if record.kind == "parallel":  # Its reverse is its twin, as a chat that opens another is.
        src, trg = (
            text.rstrip().encode(errors="replace")
            for text in record.parallel.as_read or (m.content for m in record.messages)
        )
        return [xxh3_64_intdigest(src, xxh3_64_intdigest(trg)), xxh3_64_intdigest(trg, xxh3_64_intdigest(src))]
    found, state = [], 0
    for message in record.messages:
        state = xxh3_64_intdigest(message.content.encode(), state + len(message.role))
        if message.extra and "tool_calls" in message.extra:
            state = xxh3_64_intdigest(_dump([call["function"] for call in message.extra["tool_calls"]]).encode(), state)
        if message.role == "assistant":
            found.append(state)
    return [state ^ 1] if len(found) == 1 and _is_greeting(record) else found


def _is_greeting(record: Record) -> bool:
    """A chat of nothing but "Hi" and its answer opens many others by chance, and is the twin of none of them."""
    turns = [message for message in record.messages if message.role != "system"]
    return len(turns) == 2 and _GREETING.fullmatch(turns[0].content) is not None


def _nothing_to_train(has_unprompted_answer: bool) -> RecordError:
    if has_unprompted_answer:
        return RecordError("empty_prompt", "the prompt is empty or missing. Fill it in, or set train_on: everything.")
    return RecordError("no_answer", "there is no answer to train on. A chat needs a prompt, then an answer.")


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # orjson refuses the huge integers that tool calls can hold.
