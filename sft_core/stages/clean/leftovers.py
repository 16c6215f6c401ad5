"""What another trainer's format left in the text: separators, stop sequences and control tokens.

One record may be talking about such a mark. Where most of a source's have it in the same place, it is removed.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.ledger import Ledger
from sft_core.data.markers import BOS_MARKERS, STOP_MARKERS
from sft_core.data.records import Message, Record

_SEPARATORS = ("\n\n###\n\n", "\n\n===\n\n", "\n###\n", "\n###", "###", " -->", "-->", " ->", "->", " =>")
_STOP_SEQUENCES = ("\n\n###\n\n", "\n###\n", "\n###", " ###", "###", "\nEND", " END", " STOP", "\n")
"""With the separators, and a space before each answer, what OpenAI's first fine-tuning API asked for."""
_STOP_TOKENS = tuple(marker for marker in STOP_MARKERS if marker != "</s>")  # `strip` decides on that one.
_ANSWER_ENDS = (*_STOP_TOKENS, *_STOP_SEQUENCES)
_CHAT_MARKER = re.compile(r"\[INST\]|<[|｜][\w▁]+[|｜]>|<start_of_turn>")
_FEWEST = 2
_LEFTOVER, _OPENS, _HOLDS = "leftover\0", "text opens with ", "text holds "
_KIND_OF_PART = {"prompt": "chat", "answer": "chat", "text": "text"}


class Leftover(NamedTuple):
    part: str
    """prompt, answer or text."""
    is_at_end: bool
    text: str


def note_leftovers(records: list[Record], ledger: Ledger) -> None:
    counts = ledger.evidence.counts
    chats = [record.messages for record in records if record.kind == "chat" and len(record.messages) > 1]
    texts = [record.messages[0].content for record in records if record.kind == "text"]
    for *_, prompt, answer in chats:
        if prompt.content.endswith(_SEPARATORS):
            _count("prompt", prompt.content, (), _SEPARATORS, counts)
        if answer.content.endswith(_ANSWER_ENDS) or answer.content[:1] == " ":
            _count("answer", answer.content, (" ",), _ANSWER_ENDS, counts)
    for text in texts:
        _count("text", text, BOS_MARKERS, _STOP_TOKENS, counts)
        markers = (
            found for found in _CHAT_MARKER.finditer(text, 0, 2000) if found[0] not in (*STOP_MARKERS, *BOS_MARKERS)
        )
        if marker := next(markers, None):
            is_first = text[: marker.start()].strip() in ("", *BOS_MARKERS)
            counts[(_OPENS if is_first else _HOLDS) + marker[0]] += 1


def _count(part: str, text: str, starts: Sequence[str], ends: Sequence[str], counts: Counter[str]) -> None:
    if start := next(filter(text.startswith, starts), None):
        counts[f"{_LEFTOVER}{part}\0\0{start}"] += 1
    if end := next(filter(text.rstrip().endswith, _STOP_TOKENS), None) or next(filter(text.endswith, ends), None):
        counts[f"{_LEFTOVER}{part}\0end\0{end}"] += 1


def _noted(totals: Ledger) -> Iterator[tuple[Leftover, int]]:
    for name, count in sorted(totals.evidence.counts.items()):
        if name.startswith(_LEFTOVER):
            _, part, end, text = name.split("\0")
            yield Leftover(part, bool(end), text), count


def usual_leftovers(totals: Ledger, handled: Sequence[str]) -> tuple[Leftover, ...]:
    """`handled` are those that the settings name. An arrow or an END may be text, so it takes two such signs."""
    records = totals.evidence.records
    usual = [
        left for left, count in _noted(totals) if count >= _FEWEST and 2 * count > records[_KIND_OF_PART[left.part]]
    ]
    tokens = [left for left in usual if left.text in (*BOS_MARKERS, *STOP_MARKERS)]
    has_a_mark = any(left.text.strip() for left in usual if left not in tokens)
    is_legacy = has_a_mark and len([left for left in usual if left.part != "text"]) > 1
    return tuple(left for left in (usual if is_legacy else tokens) if left.text.strip() not in handled)


def remove_leftovers(record: Record, leftovers: Sequence[Leftover], ledger: Ledger) -> None:
    for message in record.all_messages if record.kind in ("chat", "text") else ():
        part = "text" if record.kind == "text" else {"user": "prompt", "assistant": "answer"}.get(message.role)
        for leftover in leftovers:
            if leftover.part == part and not message.spans:
                _remove(message, leftover, ledger)


def _remove(message: Message, leftover: Leftover, ledger: Ledger) -> None:
    text = message.content.rstrip() if leftover.text in STOP_MARKERS else message.content
    shorter = text.removesuffix(leftover.text) if leftover.is_at_end else text.removeprefix(leftover.text)
    if shorter != text:
        message.content = shorter
        ledger.stripped[leftover.text] += 1


def check_markers(totals: Ledger, handled: Sequence[str]) -> None:
    """Stop where most texts were rendered by a template that cannot be read back."""
    for name, count in sorted(totals.evidence.counts.items()):
        marker = name.removeprefix(_OPENS).removeprefix(_HOLDS)
        is_usual = 2 * count > totals.evidence.records["text"] and (name.startswith(_OPENS) or count > _FEWEST)
        if marker != name and is_usual and marker not in handled:
            raise AmbiguousError(
                f"{count:,} text(s) hold {marker}, and are in no chat layout that can be read back into turns. "
                "If it is a control token of this model, set pretemplated: true. If it is another's, make messages of "
                "the text with a transform. To train it as letters, set pretemplated: false."
            )


def leftover_warnings(totals: Ledger, strip: Sequence[str], handled: Sequence[str]) -> Iterator[str]:
    """For control tokens that too few records have to be sure."""
    found = {left.text for left, _ in _noted(totals) if left.text in (*BOS_MARKERS, *STOP_MARKERS)}
    found |= {name.removeprefix(_OPENS) for name in totals.evidence.counts if name.startswith(_OPENS)}
    for marker in sorted(found - {*strip, *handled}):
        advice = Advice("To remove it", {"strip": [*strip, marker]})
        yield f"some text opens or ends with {marker}, which is trained as letters. {advice}"
