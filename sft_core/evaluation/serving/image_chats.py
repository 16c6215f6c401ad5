"""Recovers the chat of a prompt that has images: each becomes a word, and the rest is read back as any text is."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from sft_core.data.images import MARK
from sft_core.errors import SftError
from sft_core.evaluation.questions import Question
from sft_core.evaluation.serving.chats import ChatPrompt, ChatTemplate
from sft_core.images import decoding
from sft_core.images.reader import ImageReader
from sft_core.stages.encode.templates.forms import EscapedMessage, Form

_WORD = "ZqImageZq"


class ImageChats:
    def __init__(self, reader: ImageReader, tokenizer: Any, recipe: Mapping[str, Any] | None) -> None:
        self._reader, self._token, tokenizer = reader, reader.saved.info.image_token, copy(tokenizer)
        tokenizer.chat_template = reader.saved.info.chat_template or tokenizer.chat_template
        self._template = ChatTemplate(tokenizer, recipe)
        probe = ChatPrompt([EscapedMessage("user", f"{_WORD}{MARK}{_WORD}")], None, {}, Form())
        self._written = self._template.served_text(probe).partition(_WORD)[2].partition(_WORD)[0]
        """What the template writes for an image: its token, and any markers around that."""

    def recover(self, question: Question) -> ChatPrompt:
        files, prompt = self._reader.read(question.images), self._template.decode(question.prompt)
        with_tokens, rest = "", prompt
        for data in files:
            before, _, rest = rest.partition(self._reader.processor.text_for(decoding.check(data)))
            with_tokens += before + self._token
        for chat in self._readings((with_tokens + rest).replace(self._written, _WORD)):
            if self._template.served_text(chat).rstrip() == (with_tokens + rest).rstrip():
                return replace(chat, image_urls=tuple(map(decoding.data_url, files)))
        raise SftError(
            f"The prompt of {question.row['origin']} cannot be read back into messages, and a server takes an image "
            "only in those. Evaluate the model's folder, with --model."
        )

    def _readings(self, text: str) -> Iterator[ChatPrompt]:
        """SmolVLM's template has a space after the role only where a message opens with text."""
        for variant in dict.fromkeys([text, text.replace(f":{_WORD}", f": {_WORD}")]):
            if chat := self._template.recover(self._template.encode(variant)):
                yield replace(chat, messages=[replace(m, text=m.text.replace(_WORD, MARK)) for m in chat.messages])
