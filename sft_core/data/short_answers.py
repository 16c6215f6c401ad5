"""Short answers, such as a label or a number. Two to one prompt conflict, where two long ones may both be right."""

from xxhash import xxh3_64_intdigest

from sft_core.data.records import Record
from sft_core.data.targets import folded

NOT_SHORT = 0, 0
_MOST_BYTES, _MOST_WORDS = 64, 3
_CLOSING = " \t\r\n.!。！"


def short_answer_keys(record: Record) -> tuple[int, int]:
    """Hashes of all that precedes a chat's last answer, and of that answer. Neither counts case or spaces."""
    if record.kind != "chat" or record.is_preference:
        return NOT_SHORT
    *history, last = record.messages
    answer = last.content
    is_short = len(answer[: _MOST_BYTES + 1].encode(errors="replace")) <= _MOST_BYTES
    if not is_short or len(answer.split()) > _MOST_WORDS or last.calls_tools:
        return NOT_SHORT
    turns = [(message.role, folded(message.content), message.extra) for message in history]
    question = ascii((turns, record.tools, record.template_kwargs))
    return xxh3_64_intdigest(question.encode()), xxh3_64_intdigest(folded(answer.rstrip(_CLOSING)))
