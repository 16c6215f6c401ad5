"""A model behind an OpenAI-compatible API, and its greedy answers."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from sft_core import progress
from sft_core.errors import SftError
from sft_core.evaluation.answers import Answer, AnswerReader, Call
from sft_core.evaluation.questions import Question
from sft_core.evaluation.serving.chats import ChatPrompt, ChatTemplate
from sft_core.evaluation.serving.connection import Connection, Parsed, RefusedError
from sft_core.evaluation.serving.image_chats import ImageChats
from sft_core.images.reader import ImageReader

_GREEDY = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_EXTENSIONS = {
    **{"samplers": ["top_k"], "top_k": 1, "mirostat": 0, "repeat_penalty": 1},  # llama.cpp's
    **{"repetition_penalty": 1, "skip_special_tokens": False, "spaces_between_special_tokens": False},  # vLLM's
}
"""A penalty from a server's flags, or from a model's generation config, applies at temperature 0 too."""
_MESSAGE = ("choices", 0, "message")


class _Model(BaseModel):
    id: str
    aliases: list[str] | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[_Model] | None = None


class _ToolCall(BaseModel):
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: Any = Field(validation_alias=AliasPath("function", "arguments"))

    def parsed(self) -> Call:
        try:
            return Call(self.name, json.loads(self.arguments or "{}"))
        except (ValueError, TypeError, RecursionError):
            return Call(self.name, self.arguments)


class Reply(BaseModel):
    """From the route for chats, or from that for text."""

    finish_reason: str | None = Field(validation_alias=AliasPath("choices", 0, "finish_reason"))
    content: str | None = Field(
        None, validation_alias=AliasChoices(AliasPath(*_MESSAGE, "content"), AliasPath("choices", 0, "text"))
    )
    reasoning_content: str | None = Field(None, validation_alias=AliasPath(*_MESSAGE, "reasoning_content"))
    reasoning: str | None = Field(None, validation_alias=AliasPath(*_MESSAGE, "reasoning"))
    calls: list[_ToolCall] | None = Field(None, validation_alias=AliasPath(*_MESSAGE, "tool_calls"))
    prompt_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "prompt_tokens"))
    completion_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))

    @property
    def stopped(self) -> bool:
        return self.finish_reason != "length"

    @property
    def thought(self) -> str:
        return self.reasoning_content or self.reasoning or ""


_UNREADABLE = Reply.model_validate({"choices": [{"finish_reason": "length"}]})
"""llama.cpp answers with an error where it cannot parse what the model wrote, such as half a character."""


class Endpoint:
    def __init__(self, url: str, served_model: str | None = None) -> None:
        self._connection, self._served_model = Connection(url), served_model
        self._takes_extensions = True

    @property
    def name(self) -> str:
        """The served model's, or the address if the server names none."""
        return self._model.id if self._model else self._connection.root

    def answer(
        self,
        questions: Sequence[Question],
        max_new_tokens: Sequence[int],
        tokenizer: Any,
        concurrency: int,
        recipe: Mapping[str, Any] | None = None,
        images: ImageReader | None = None,
    ) -> list[Answer]:
        """Greedy answers, in order. Pass the manifest's `recipe`, which has the template's variables and date."""
        template, reader = ChatTemplate(tokenizer, recipe), AnswerReader(tokenizer)
        with_images = ImageChats(images, tokenizer, recipe) if images else None
        chats = [
            with_images.recover(question) if with_images and question.images else template.recover(question.prompt)
            for question in questions
        ]
        if lost := chats.count(None):
            message = f"{lost:,} prompt(s) could not be read back into messages, and are sent as ids."
            progress.report(progress.Event("generate", message=message))
        rooms = [self.room(question.prompt, most) for question, most in zip(questions, max_new_tokens, strict=True)]

        def ask(question: Question, chat: ChatPrompt | None, room: int) -> Reply:
            if chat:
                return self.chat(chat.request(), room)
            return self.complete(question.prompt, room, keep=template.control_tokens)

        pool = ThreadPoolExecutor(concurrency)
        try:
            replies = [pool.submit(ask, *each) for each in zip(questions, chats, rooms, strict=True)]
            for reply in as_completed(replies):
                reply.result()
                progress.report(progress.Event("generate", 1))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if unreadable := sum(reply.result() is _UNREADABLE for reply in replies):
            message = f"The server could not parse {unreadable:,} of its model's answers. They count as cut off."
            progress.report(progress.Event("generate", message=message))
        return [
            _answer_of(reply.result(), template.decode(question.prompt), chat, template, reader)
            for question, chat, reply in zip(questions, chats, replies, strict=True)
        ]

    def room(self, prompt: list[int], max_new_tokens: int) -> int:
        """vLLM refuses a request that could outgrow its context, where llama.cpp cuts the answer off."""
        context = self._model and self._model.max_model_len
        return max(1, min(max_new_tokens, context - len(prompt))) if context else max_new_tokens

    def chat(self, request: dict[str, Any], max_tokens: int) -> Reply:
        return self._generate("/v1/chat/completions", request | {"max_tokens": max_tokens}, {})

    def complete(self, ids: list[int], max_tokens: int, keep: Sequence[str] = ()) -> Reply:
        """`keep` are the control tokens that must stay in the text."""
        body = {"prompt": ids, "max_tokens": max_tokens}
        return self._generate("/v1/completions", body, {"preserved_tokens": list(keep)})

    def post(self, path: str, body: dict[str, Any], reply: type[Parsed]) -> Parsed:
        return self._connection.request(path, reply, ({"model": self._model.id} if self._model else {}) | body)

    def _generate(self, path: str, body: dict[str, Any], more_extensions: dict[str, Any]) -> Reply:
        """A server that refuses the fields which it does not know is asked without them from then on."""
        if self._takes_extensions:
            try:
                return self._reply(path, body | _GREEDY | _EXTENSIONS | more_extensions)
            except RefusedError as error:
                if error.status not in (400, 422):
                    raise
        reply = self._reply(path, body | _GREEDY)
        self._takes_extensions = False
        return reply

    def _reply(self, path: str, body: dict[str, Any]) -> Reply:
        try:
            return self.post(path, body, Reply)
        except RefusedError as error:
            if error.status == 500 and "Failed to parse input" in str(error):
                return _UNREADABLE
            raise

    @cached_property
    def _model(self) -> _Model | None:
        """llama.cpp answers to any name, so one that a server does not list would get another model's scores."""
        try:
            models = self._connection.request("/v1/models", _Models).data or []
        except RefusedError:
            models = []
        wanted = self._served_model
        if not models:
            return _Model(id=wanted) if wanted else None
        matching = [model for model in models if wanted in (None, model.id, *(model.aliases or ()))]
        if len(matching) == 1:
            return matching[0]
        problem = f'has no model "{wanted}"' if wanted else "has several models"
        names = ", ".join(model.id for model in models[:20])
        raise SftError(f"{self._connection.root} {problem}. Set --served-model to one of: {names}.")


def _answer_of(
    reply: Reply, prompt: str, chat: ChatPrompt | None, template: ChatTemplate, reader: AnswerReader
) -> Answer:
    """A server takes the markup out of an answer, as far as it knows it. The template puts that back into `text`."""
    prompt = "" if reply.thought else prompt  # Else the text would pass for the reasoning that the prompt opens.
    read = reader.read(reply.content or "", prompt, reply.stopped)
    is_as_written = read.content != read.text and not (reply.thought or reply.calls)
    if chat is None or is_as_written:
        return read
    calls = tuple(call.parsed() for call in reply.calls or ()) or read.calls
    answer = replace(read, reasoning=reply.thought.strip() or read.reasoning, calls=calls)
    texts = [template.answer_text(chat, answer)]
    if (written := reply.completion_tokens) and not (calls or answer.reasoning):
        # Only its length shows whether the model wrote the markup of a plain answer, such as an empty <think> block.
        texts = sorted([*texts, read.text], key=lambda text: abs(len(template.encode(text)) - written))
    return replace(answer, text=texts[0])
