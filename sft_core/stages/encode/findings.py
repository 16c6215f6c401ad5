"""What encoding shows of a source: text that is not trained as it was meant, and rows that repeat each other."""

from collections import Counter
from collections.abc import Iterator

from sft_core.data.ledger import Ledger
from sft_core.data.records import Record
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.tokens.engine import Engine

TOKENS, REPEATED_BY_TEMPLATE, REPEATED_BY_CUTTING = "tokens", "repeated by the template", "repeated by cutting"
_UNWRITABLE = "unwritable "
_NOTABLE_SHARE = 0.1


def note_spelled_tokens(records: list[Record], tokens: Controls, ledger: Ledger) -> None:
    """`tokens` are special tokens that no template writes, such as those that the user added."""
    for record in records:
        for message in record.messages:
            if message.train and tokens.occur_in(message.content):
                token = tokens.pattern.findall(message.content)[0]
                ledger.warn(
                    f"some answers hold the special token {token}, which is trained as letters. "
                    f'To train it as one token, set control_tokens: ["{token}"].'
                )


def count_unwritable(records: list[Record], engine: Engine, ledger: Ledger) -> None:
    messages = [
        message for record in {id(record): record for record in records}.values() for message in record.messages
    ]
    text = "".join(message.content + (message.extra or {}).get("reasoning_content", "") for message in messages)
    for character, count in Counter(text).items():
        if character not in " \t\r\n" and not engine.can_write(character):
            ledger.counts[f"{_UNWRITABLE}U+{ord(character):04X}"] += count


def warnings(counts: Counter[str], max_history: int | None) -> Iterator[str]:
    tokens, by_template, by_cutting = counts[TOKENS], counts[REPEATED_BY_TEMPLATE], counts[REPEATED_BY_CUTTING]
    if by_template > _NOTABLE_SHARE * tokens:
        yield (
            f"the template rewrites earlier turns, so some turns need a row each: {tokens:,} tokens, where one row a "
            f"chat would take {tokens - by_template:,}. To avoid that, set train_on: last-turn, or keep the "
            "history as it was written, with the template's switch in template_kwargs or with another --template."
        )
    cut, uncut = tokens - by_template, tokens - by_template - by_cutting
    if by_cutting and cut >= 3 * uncut:
        yield (
            f"the rows of cut chats repeat their history: {cut:,} tokens, where the chats have {uncut:,}. "
            f"{'Set' if max_history is None else 'Lower'} max_history, the most that a row repeats, such as to half of "
            "max_length."
        )
    lost = {name.removeprefix(_UNWRITABLE): n for name, n in sorted(counts.items()) if name.startswith(_UNWRITABLE)}
    if lost:
        examples = ", ".join(f"{name} ({count:,})" for name, count in Counter(lost).most_common(5))
        yield (
            f"the tokenizer cannot write {sum(lost.values()):,} character(s), which vanish or become its unknown "
            f"token, as they do when the model is served: {examples}. Remove them with strip, or use another tokenizer."
        )
