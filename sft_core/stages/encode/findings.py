"""What encoding shows of a source: text that is not trained as it was meant, and rows that repeat each other."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.images import INVALID_IMAGE, replace_placeholders
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.encode.templates.checks import leaves
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.tokens.engine import Engine
from sft_core.stages.encode.tokens.resolve import ChatFormat
from sft_core.store.manifest import ProcessorInfo

TOKENS, REPEATED_BY_TEMPLATE, REPEATED_BY_CUTTING = "tokens", "repeated by the template", "repeated by cutting"
_UNWRITABLE, _SPELLED = "unwritable ", "spelled "
_MANY_RECORDS, _TOKENS_NAMED = 10, 5
_NOTABLE_SHARE = 0.1
_STRIP_OR_CHANGE = "Remove such characters with strip, or use another tokenizer."


def count_spelled_tokens(records: list[Record], tokens: Controls, ledger: Ledger) -> None:
    """`tokens` are special tokens that no template writes, such as those that the user added."""
    for record in records:
        answers = "\n".join(message.content for message in record.all_messages if message.train)
        if record.kind != "tokens" and tokens.occur_in(answers):
            ledger.counts.update({_SPELLED + token for token in tokens.pattern.findall(answers)})


def _spelled(totals: Ledger) -> dict[str, int]:
    return {name.removeprefix(_SPELLED): n for name, n in sorted(totals.counts.items()) if name.startswith(_SPELLED)}


def check_spelled_tokens(totals: Ledger, named: ChatFormat) -> None:
    """A few answers may be talking about a token. If many hold it, it may well be meant as one, and the build stops."""
    counts = _spelled(totals)
    if usual := [token for token, count in counts.items() if count >= max(_MANY_RECORDS, _NOTABLE_SHARE * totals.read)]:
        raise AmbiguousError(
            f"the answers of {counts[usual[0]]:,} records hold the special token {usual[0]}, which the template "
            "never writes.",
            [
                Advice("To train it as one token", {"control_tokens": [*named.control_tokens, *usual]}),
                Advice("To train it as letters", {"text_tokens": usual}),
            ],
        )


def spelled_token_warnings(totals: Ledger) -> Iterator[str]:
    for token in list(_spelled(totals))[:_TOKENS_NAMED]:
        yield (
            f"some answers hold the special token {token}, which is trained as letters. "
            f'To train it as one token, set control_tokens: ["{token}"].'
        )


def writable(records: list[Record], engine: Engine, everything: bool, ledger: Ledger) -> list[Record]:
    """Rejects those whose trained text would lose a visible character. Other lost characters are counted."""
    if not engine.may_lose_text(_text_of(message) for record in records for message in record.all_messages):
        return records
    can_write, kept = cache(engine.can_write), []
    for record in records:
        lost, visible = Counter[str](), list[str]()
        for message in record.all_messages:
            found = {c: n for c, n in Counter(_text_of(message)).items() if c not in " \t\r\n" and not can_write(c)}
            lost.update(found)
            if message.train or (everything and message.role != "assistant"):
                visible += filter(str.isprintable, found)
        if visible and record.kind != "tokens":
            detail = f"the tokenizer cannot write {visible[0]} (U+{ord(visible[0]):04X}), which would be trained."
            ledger.reject(record, RecordError("text_dropped", f"{detail} {_STRIP_OR_CHANGE}"))
        else:
            ledger.counts.update({f"{_UNWRITABLE}U+{ord(character):04X}": n for character, n in lost.items()})
            kept.append(record)
    return kept


def without_stray_slots(
    records: list[Record], processor: ProcessorInfo, pretemplated: bool, ledger: Ledger
) -> list[Record]:
    """Rejects the rows of ids and the pretemplated texts that have an image's tokens. They cannot bring the image."""
    slots, kept = {~token for token in processor.slot_ids} | set(processor.slot_ids), []
    for record in records:
        is_rendered = pretemplated and record.kind == "text" and processor.image_token in record.messages[0].content
        if is_rendered or not slots.isdisjoint(record.tokens):
            detail = "it has the tokens of an image, and no image. Build it from its messages and images."
            ledger.reject(record, RecordError(INVALID_IMAGE, detail))
        else:
            kept.append(record)
    return kept


def _text_of(message: Message) -> str:
    if message.images:
        return replace_placeholders(message.content, message.images, "")
    if not message.extra:
        return message.content
    calls = leaves([call["function"] for call in message.extra.get("tool_calls", ())])
    return "".join([message.content, message.extra.get("reasoning_content", ""), *calls])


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
            f"token, as they do when the model is served: {examples}. {_STRIP_OR_CHANGE}"
        )
