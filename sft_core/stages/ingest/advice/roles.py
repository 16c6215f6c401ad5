"""Guesses what the roles of a source's chats mean."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sft_core.stages.ingest.schemas.messages import ROLE_KEYS, ROLES, is_message
from sft_core.stages.ingest.schemas.unused import words_of
from sft_core.stages.ingest.values import plain_name, structure_in

_BY_WORD = {
    **dict.fromkeys(("customer", "client", "patient", "person", "seeker", "usr", "student", "caller"), "user"),
    **dict.fromkeys(("bot", "ai", "agent", "doctor", "therapist", "counselor", "supporter", "teacher"), "assistant"),
    **dict.fromkeys(("tool", "api", "function", "result"), "tool"),
}
_DEEPEST = 3


def guess_roles(sample: list[dict[str, Any]], known: Mapping[str, str]) -> dict[str, str]:
    """Where its name does not say, the first speaker is the user, and whoever answers the user is the assistant."""
    meanings = ROLES | {plain_name(role): meaning for role, meaning in known.items()}
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for speakers in (speakers for value in sample for speakers in _chats(value)):
        own = {name: meanings.get(plain_name(name)) or _by_word(name) for name in speakers}
        for before, name in zip([None, *speakers], speakers, strict=False):
            last = own[before] if before else None
            if own[name] is None:
                opens_for_two_others = last is None and len(own) > 2 and speakers.count(name) == 1
                own[name] = "system" if opens_for_two_others else "assistant" if "user" in own.values() else "user"
            is_the_answerer = own[name] == "system" and last == "user" and "assistant" not in own.values()
            if is_the_answerer or plain_name(name) not in meanings:
                votes[name]["assistant" if is_the_answerer else str(own[name])] += 1
    return dict(known) | {name: counted.most_common(1)[0][0] for name, counted in votes.items()}


def _by_word(name: str) -> str | None:
    return next((_BY_WORD[word] for word in words_of(name) if word in _BY_WORD), None)


def _chats(value: Any, depth: int = 0) -> Iterator[list[str]]:
    """The speakers of each list of messages."""
    value = structure_in(value)
    if isinstance(value, list) and value and all(map(is_message, value)):
        named = ({plain_name(key): item for key, item in message.items()} for message in value)
        yield [str(next(keys[key] for key in ROLE_KEYS if key in keys)) for keys in named]
    elif isinstance(value, dict) and depth < _DEEPEST:
        for item in value.values():
            yield from _chats(item, depth + 1)
