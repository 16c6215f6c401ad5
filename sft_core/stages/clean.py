"""The clean stage: strips unwanted strings, aligns parallel text and gives each record its identity."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import orjson
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from sft_core.config.recipe import TrainOn
from sft_core.data.hashing import key_of
from sft_core.data.ledger import Ledger
from sft_core.data.records import LINE_END, Message, Record
from sft_core.data.targets import folded
from sft_core.errors import RecordError
from sft_core.stages.base import RecordStage

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_CHAT_MARKER = re.compile(r"(<s> ?)?\[INST\]|<[|｜][\w▁]+[|｜]>|<start_of_turn>|\A<s>|\A<bos>")
_END_MARKER = re.compile(r"(<[|｜][\w▁]+[|｜]>|<end_of_turn>|<eos>)\s*\Z")
_LAST_OF_MARKER = (">", "\n", " ")
_CLOSING = " \t\r\n.?!。？！"
_GREETING = re.compile(
    r"(?i)\W{0,3}(hi|hello|hey|good (morning|afternoon|evening)|hola|bonjour|hallo|ciao|olá"
    r"|привет|你好|您好|こんにちは)( there| again)?\W{0,3}"
)


@dataclass(frozen=True)
class Clean(RecordStage):
    name = "clean"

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

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            kept = []
            for record in records:
                try:
                    if record.kind == "chat":
                        self._chat(record, ledger)
                    elif record.kind == "text":
                        self._text(record, ledger)
                    else:
                        self._parallel(record, ledger)
                    record.digest = self._digest(record)
                    record.openings = _openings(record)
                    kept.append(record)
                except RecordError as error:
                    ledger.reject(record, error)
            yield kept

    def _chat(self, record: Record, ledger: Ledger) -> None:
        messages = record.messages
        # With nothing but answers, a chat is a text to learn from in the template's layout.
        is_prompted = self.train_on == "everything" and all(message.role != "user" for message in messages)
        last_answer, has_unprompted_answer = -1, False
        for index, message in enumerate(messages):
            message.content = text = _strip(message.content, self.strip, ledger)
            if message.extra:
                self._strip_reasoning(message.extra, ledger)
            if text[-1:] in _LAST_OF_MARKER or text[:1] in "<[":
                _check_markers(message, self.control_tokens, ledger)
            is_blank = not text or text.isspace()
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
        if last_answer < 0:
            raise _nothing_to_train(has_unprompted_answer)
        if trailing := len(messages) - 1 - last_answer:
            detail = f"the last {trailing} message(s) come after the last trained answer."
            ledger.drop_part(record, "trailing_messages", detail)
            del messages[last_answer + 1 :]

    def _strip_reasoning(self, extra: dict[str, str], ledger: Ledger) -> None:
        if "reasoning_content" in extra:
            extra["reasoning_content"] = _strip(extra["reasoning_content"], self.strip, ledger)

    def _text(self, record: Record, ledger: Ledger) -> None:
        (message,) = record.messages
        if self.pretemplated:
            text = _strip(message.content, [string for string in self.strip if not _TAG.fullmatch(string)], ledger)
        else:
            text = _strip(message.content, self.strip, ledger)
            marker = _CHAT_MARKER.search(text[:2000]) or _END_MARKER.search(text[-40:])
            if marker and marker[0].strip() not in self.control_tokens:
                ledger.warn(
                    f"some text holds {marker[0].strip()}, which is trained as letters. If a chat template has been "
                    "applied to it, set pretemplated: true. If not, add the marker to strip."
                )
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
        return [_strip(line, self.strip, ledger) for line in LINE_END.split(message.content)]

    @cached_property
    def _prompt_key(self) -> str:
        """Tells apart parallel documents that are equal but get different prompts."""
        key = key_of(self.prompt, self.system, self.src_lang, self.trg_lang)
        return key_of(key, "both directions") if self.both_directions else key

    def _digest(self, record: Record) -> bytes:
        """The hashes of the content, the group and the user turns. With no such turn, all the text stands for them.

        Sides and samples follow from the first two, so what they hash can never change.
        """
        messages = record.messages
        if record.kind == "text":
            content: object = [("fragment" if record.is_cut_short else "text", messages[0].content, True, None)]
        else:
            content = [(m.role, m.content, m.train, m.extra and _dump(m.extra)) for m in messages]
        prompt: object = record.kind == "parallel" and self._prompt_key
        if record.languages or record.template_kwargs:
            prompt = [prompt, record.languages, _dump(record.template_kwargs)]
        try:
            whole = orjson.dumps((content, record.tools and _dump(record.tools), prompt))
            asked = _asked(record)
            group = orjson.dumps(record.group or asked)
            return xxh3_128_digest(whole) + xxh3_64_digest(group) + xxh3_64_digest(_loosely(asked))
        except orjson.JSONEncodeError:  # Readers pass bytes that are not UTF-8 on as lone surrogates.
            raise RecordError(
                "invalid_encoding",
                "the text is not valid Unicode. For a file in a legacy encoding, name it: --encoding cp1252, say.",
            ) from None


def _asked(record: Record) -> list[str]:
    messages = record.messages
    if record.as_read:
        return [record.as_read[0]]
    return [m.content for m in messages if m.role == "user"] or [m.content for m in messages]


def _loosely(turns: list[str]) -> bytes:
    """The same for turns that differ only in case, spacing or a closing mark."""
    return b"\0".join([folded(turn.rstrip(_CLOSING)) for turn in turns])


def _openings(record: Record) -> list[int]:
    """Weights, reasoning and the ids of calls may differ between two exports of one chat, and are left out."""
    if record.kind == "parallel":  # Its reverse is its twin, as a chat that opens another is.
        src, trg = (
            text.rstrip().encode(errors="replace") for text in record.as_read or (m.content for m in record.messages)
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


def _strip(text: str, unwanted: Sequence[str], ledger: Ledger) -> str:
    for string in unwanted:
        if string in text:
            break
    else:
        return text
    ledger.stripped.update({string: text.count(string) for string in unwanted if string in text})
    if "</s>" in unwanted and "</s>" in text and "<s>" not in unwanted and "<s>" in text:
        ledger.warn(
            "stripping </s> leaves <s> open in some text. If they are HTML tags, set strip: []. "
            'If they are markers, set strip: ["<s>", "</s>"].'
        )
    return strip_all(text, unwanted)


def _check_markers(message: Message, real: Sequence[str], ledger: Ledger) -> None:
    """A control token in a message stays text. At its very edge, that is seldom what was meant."""
    marker = _END_MARKER.search(message.content[-40:]) if message.train else _CHAT_MARKER.match(message.content)
    if marker is None or marker[0].strip() in real:
        return
    if message.train:
        ledger.warn(
            f"some answers end with {marker[0].strip()}, which is trained as letters before the real stop token. "
            f'Remove it with strip: ["</s>", "{marker[0].strip()}"].'
        )
    else:
        ledger.warn(
            f"some prompts start with {marker[0]}, as if a chat template had been applied already. It is applied "
            "again around them. Remove the markers with strip, or join prompt and answer as a pretemplated text."
        )


def strip_all(text: str, unwanted: Sequence[str]) -> str:
    """Remove strings until none is left, even those that a removal forms, in linear time."""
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
