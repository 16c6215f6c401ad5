"""The ids that a server makes of a chat, from the routes that llama.cpp and vLLM have for that."""

from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from sft_core.evaluation.serving.connection import RefusedError
from sft_core.evaluation.serving.endpoint import Endpoint

GREETING = {"messages": [{"role": "user", "content": "Hello"}]}


class _Tokens(BaseModel):
    tokens: list[int]


class _Text(BaseModel):
    text: str = Field(validation_alias=AliasChoices("prompt", "content"))


@dataclass(frozen=True)
class ServedTokenizer:
    """As vLLM has it, whose /tokenize takes what its chat route does."""

    endpoint: Endpoint

    def of_chat(self, request: dict[str, Any]) -> list[int]:
        return self._tokenize(request)

    def of_text(self, text: str) -> list[int]:
        """With no BOS added."""
        return self._tokenize({"prompt": text, "add_special_tokens": False})

    def decode(self, ids: list[int]) -> str | None:
        """None if the server will not."""
        try:
            return self.endpoint.post("/detokenize", {"tokens": ids}, _Text).text
        except RefusedError:
            return None

    def _tokenize(self, body: dict[str, Any]) -> list[int]:
        return self.endpoint.post("/tokenize", body, _Tokens).tokens


class _LlamaCpp(ServedTokenizer):
    def of_chat(self, request: dict[str, Any]) -> list[int]:
        """Where the model's file asks for a BOS, the template's is taken off the text, and tokenizing adds one."""
        text = self.endpoint.post("/apply-template", request, _Text).text
        return self._tokenize({"content": text, "add_special": True, "parse_special": True})

    def of_text(self, text: str) -> list[int]:
        return self._tokenize({"content": text, "add_special": False, "parse_special": True})


def find_tokenizer(endpoint: Endpoint) -> ServedTokenizer | None:
    """None if the server gives no ids."""
    for tokenizer in (_LlamaCpp(endpoint), ServedTokenizer(endpoint)):
        try:
            if tokenizer.of_chat(GREETING):
                return tokenizer
        except RefusedError:
            continue
    return None
