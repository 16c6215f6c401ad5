"""Whether a served model stops. That takes a server which knows the stop token, and a model which writes it.

An answer that runs on shows neither fault, since it may just be long. So the server is made to generate the token, and
the model is given whole reference answers to go on from.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from sft_core.evaluation.questions import Question
from sft_core.evaluation.serving.chats import ChatPrompt, ChatTemplate
from sft_core.evaluation.serving.connection import RefusedError
from sft_core.evaluation.serving.endpoint import Endpoint, Reply
from sft_core.evaluation.serving.served_ids import GREETING

_ANSWERS, _ENDINGS = 3, 12
_ROOM_TO_END, _ROOM_TO_RAMBLE = 16, 1024
_FORCED_TOKENS = 4
_TEACH_THE_SERVER = (
    "Make it the model's EOS: eos_token_id in generation_config.json for vLLM, and --override-kv "
    "tokenizer.ggml.eot_token_id=int:{id} for llama.cpp. Do not serve with --ignore-eos."
)


class Stopping(NamedTuple):
    stops: bool | None
    """None if it could not be checked."""
    detail: str


def check_stopping(
    endpoint: Endpoint, template: ChatTemplate, prompts: list[tuple[Question, ChatPrompt]], stop_ids: list[int]
) -> Stopping:
    ended = [(question, chat) for question, chat in prompts if question.answer[-1] in stop_ids]
    ended.sort(key=lambda pair: len(pair[0].prompt) + 8 * len(pair[0].answer))  # Those that take least time.
    tokens = {number: template.decode([number]) for number in sorted({each.answer[-1] for each, _ in ended})}
    known = {number: _stops_when_forced(endpoint, template, number) for number in tokens}
    for number, is_known in known.items():
        if is_known is False:
            return _unknown_to_the_server(tokens[number], number)
    asked = 0
    for reply, success in _attempts(endpoint, ended):
        asked += 1
        for number, token in tokens.items():
            if known[number] is None and (reply.content or "").partition(token)[2].strip():
                return _unknown_to_the_server(token, number)
        if reply.stopped:
            return Stopping(True, success)
    if not asked:
        return Stopping(None, "Stopping is not checked: the server took no prompt whose answer has a stop token.")
    problem = f"The model does not stop: none of {asked} answers ended."
    if None in known.values():
        remedy = _TEACH_THE_SERVER.format(id=next(iter(tokens)))
        return Stopping(False, f"{problem} The server may not know {' or '.join(tokens.values())}. {remedy}")
    remedy = "Check that it serves the tuned weights, and that they were trained for long enough."
    return Stopping(False, f"{problem} The server knows the stop token, but the model does not write it. {remedy}")


def _unknown_to_the_server(token: str, number: int) -> Stopping:
    problem = f"The server does not stop at {token} (id {number}), which ends the trained answers."
    return Stopping(False, f"{problem} {_TEACH_THE_SERVER.format(id=number)}")


def _stops_when_forced(endpoint: Endpoint, template: ChatTemplate, token: int) -> bool | None:
    """None if the server does not obey logit_bias, which a forced letter shows."""

    def forcing(number: int) -> Reply:
        return endpoint.chat(GREETING | {"logit_bias": {str(number): 100}}, _FORCED_TOKENS)

    try:
        letter = forcing(template.encode("Q")[-1])
        return forcing(token).stopped if (letter.thought + (letter.content or "")).count("Q") > 2 else None
    except RefusedError:
        return None


def _attempts(endpoint: Endpoint, prompts: list[tuple[Question, ChatPrompt]]) -> Iterator[tuple[Reply, str]]:
    """Ever easier ways for a model to show that it stops, each with what to say if it does."""

    def free(more_room: int) -> Iterator[Reply]:
        for question, chat in prompts[:_ANSWERS]:
            room = endpoint.room(question.prompt, 2 * len(question.answer) + more_room)
            yield from _if_taken(partial(endpoint.chat, chat.request(), room))

    yield from ((reply, "The model stops.") for reply in free(2 * _ROOM_TO_END))
    can_go_on = False
    for question, _ in prompts[:_ENDINGS]:
        whole = question.prompt + question.answer[:-1]
        for reply in _if_taken(partial(endpoint.complete, whole, endpoint.room(whole, _ROOM_TO_END))):
            can_go_on = True
            yield reply, "The model stops after a reference answer. Its own ran to over twice that length."
    if not can_go_on or len(prompts) < _ENDINGS:
        yield from ((reply, "The model stops, though after a long answer.") for reply in free(_ROOM_TO_RAMBLE))


def _if_taken(ask: Callable[[], Reply]) -> list[Reply]:
    """A server may lack the route for ids, or a parser for the calls of a chat with tools."""
    try:
        return [ask()]
    except RefusedError:
        return []
