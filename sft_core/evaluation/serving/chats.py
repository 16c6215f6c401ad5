"""Recovers the chat that a prompt was made from. Shards hold only ids, and a server must be sent messages.

A reading of a prompt is accepted only if the dataset's template, given that chat, writes the prompt again.
"""

import datetime
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby, islice
from typing import Any

from tokenizers.decoders import DecodeStream

from sft_core.config.recipe import Recipe
from sft_core.config.template import Specials, Template
from sft_core.data.records import Tools
from sft_core.errors import RecordError, SftError
from sft_core.evaluation.answers import Answer
from sft_core.evaluation.call_syntax import HERMES
from sft_core.evaluation.serving.chat_grammar import Grammar, Reading
from sft_core.stages.encode.templates.builtin import get_template, template_names
from sft_core.stages.encode.templates.endings import Stops
from sft_core.stages.encode.templates.forms import THOUGHT_KEYS, EscapedMessage, Form
from sft_core.stages.encode.templates.jinja import JinjaSource, Renderer
from sft_core.stages.encode.templates.jinja_layout import compile_templates
from sft_core.stages.encode.templates.probe import ANSWER, Probe, Traits
from sft_core.stages.encode.tokens.controls import Controls

_MOST_READINGS = 16
_SWITCHES: tuple[dict[str, Any], ...] = (
    *({name: value} for name in ("enable_thinking", "thinking") for value in (False, True)),
    *({"reasoning_effort": effort} for effort in ("low", "medium", "high")),
)
"""What a record may have set for itself. The dataset keeps only the variables of its recipe."""


@dataclass(frozen=True)
class ChatPrompt:
    """A chat that waits for an answer."""

    messages: list[EscapedMessage]
    tools: Tools
    variables: dict[str, Any]
    form: Form
    """How the dataset's template takes it."""
    has_tools_as_text: bool = False
    """Its definitions could not be read back, and stay in the text of a message."""
    image_urls: tuple[str, ...] = ()
    """One for each mark in its messages."""

    def request(self) -> dict[str, Any]:
        """Its fields in a request to /v1/chat/completions."""
        thought = self.form.thought if self.form.thought in ("inline", "as typed") else THOUGHT_KEYS[1]
        form = Form(thought=thought, arguments_as_text=True, linked=self.form.linked, developer_role="developer")
        optional = {"tools": self.tools, "chat_template_kwargs": self.variables}
        messages, urls = form.chat(self.messages), iter(self.image_urls)
        for parts in (message["content"] for message in messages if isinstance(message["content"], list)):
            parts[:] = [
                {"type": "image_url", "image_url": {"url": next(urls)}} if p["type"] == "image" else p for p in parts
            ]
        return {"messages": messages} | {name: value for name, value in optional.items() if value}


class ChatTemplate:
    """A dataset's chat template, in both directions."""

    def __init__(self, tokenizer: Any, recipe: Mapping[str, Any] | None = None) -> None:
        """`recipe` is the manifest's. Without it, the template is taken to have had the default settings."""
        self._tokenizer, self._recipe = tokenizer, recipe or {}
        self._core, self._specials = tokenizer.backend_tokenizer, Specials.of(tokenizer)
        found = tokenizer.chat_template or {}
        self._sources: dict[str, str] = found if isinstance(found, dict) else {"default": found}
        default_date = Recipe.model_fields["template_date"].default
        self._date = datetime.date.fromisoformat(str(self._recipe.get("template_date", default_date)))
        self._compiled, self._grammar = cache(self._compile), cache(self._learn)
        self._layout = _layout_of(self._recipe.get("template"))

    @property
    def control_tokens(self) -> list[str]:
        """Those that the template writes."""
        return sorted({token for traits in self._traits.values() for token in traits.written})

    def recover(self, prompt: list[int]) -> ChatPrompt | None:
        """None if no chat is found that gives this prompt."""
        if not self._forms:
            return None
        text, tried = self.decode(prompt), []
        for chat in self._candidates(self._escaped(prompt)):
            if self._is_served_as(chat, text):
                return _with_ids(chat)
            tried.append(chat)
        return next((_with_ids(chat) for chat in tried if self._is_written_as(chat, text)), None)

    def may_offer_tools(self, prompt: list[int]) -> bool:
        """True too if it cannot be read back, or tells in its own words how to write a call."""
        chat = self.recover(prompt)
        return not chat or bool(chat.tools) or chat.has_tools_as_text or HERMES.opener in self.decode(prompt)

    def served_text(self, chat: ChatPrompt, today: datetime.date | None = None) -> str:
        """The prompt as a server with this template writes it, on the dataset's date or on another."""
        return self._render(chat, True, today)

    def answer_text(self, chat: ChatPrompt, answer: Answer) -> str:
        """An answer's parts as the template writes them, up to the stop token."""
        calls = [{"type": "function", "function": call._asdict()} for call in answer.calls]
        said = EscapedMessage("assistant", answer.content, thought=answer.reasoning or None, calls=calls)
        whole = self._render(replace(chat, messages=[*chat.messages, said]), False)
        served = self.served_text(chat)
        if not whole.startswith(served):
            return answer.content
        return self._stops.pattern.split(whole.removeprefix(served))[0].strip()

    def has_typed_tokens(self, prompt: list[int]) -> bool:
        """Whether it spells out a control token, which a server would take for the token."""
        return self._escaped(prompt) != self.decode(prompt)

    def encode(self, text: str) -> list[int]:
        """As a server does: whole, and with each control token as one id."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int]) -> str:
        return str(self._core.decode(ids, skip_special_tokens=False))

    def _compile(self, date: datetime.date) -> tuple[dict[str, Renderer], Stops]:
        names = {name: token for name, token in self._tokenizer.special_tokens_map.items() if isinstance(token, str)}
        variables = names | self._recipe.get("template_kwargs", {})
        sources = {name: JinjaSource(text, variables, date) for name, text in self._sources.items()}
        renderers, stops = compile_templates(sources, self._added, self._specials, None)
        return {"tool_use": renderers["default"]} | renderers, stops

    @cached_property
    def _added(self) -> list[Any]:
        return list(self._tokenizer.added_tokens_decoder.values())

    @cached_property
    def _traits(self) -> dict[str, Traits]:
        """By the template's name. None, if the tokenizer has no template that can lay a chat out."""
        try:
            renderers, stops = self._compiled(self._date)
            traits = {render: Probe(render, stops).traits() for render in set(renderers.values())}
        except SftError:
            return {}
        return {name: traits[render] for name, render in renderers.items()}

    @cached_property
    def _forms(self) -> dict[str, list[Form]]:
        return {name: [traits.form, *traits.other_forms] for name, traits in self._traits.items()}

    @cached_property
    def _stops(self) -> Controls:
        endings = [ending for traits in self._traits.values() for ending in (traits.ending, traits.call_ending)]
        return Controls([self._specials.eos, *(ending.stop for ending in endings)])

    @cached_property
    def _controls(self) -> Controls:
        return self._compiled(self._date)[1].controls

    @cached_property
    def _choices(self) -> list[dict[str, Any]]:
        """The sets of variables that a prompt may have been written with."""
        shared = self._recipe.get("template_kwargs", {})
        known = [shared | source.get("template_kwargs", {}) for source in self._recipe.get("sources", [])] or [shared]
        text = "".join(self._sources.values())
        switched = [given | switch for given in known for switch in _SWITCHES if all(name in text for name in switch)]
        choices = [] if self._layout else known + switched
        return [choice for number, choice in enumerate(choices) if choice not in choices[:number]] or [{}]

    def _learn(self, choice: int) -> Grammar:
        def render(probe: Reading) -> str:
            forms = self._forms["tool_use" if probe.tools else "default"]
            texts = (self._trained_text(ChatPrompt(*probe, self._choices[choice], form)) for form in forms)
            return max(texts, key=lambda text: text.count("ZqT"))  # Some take a thought beside a call in another form.

        return Grammar(render, self._controls)

    def _render(self, chat: ChatPrompt, is_prompt: bool, today: datetime.date | None = None) -> str:
        """Empty if the template refuses the chat."""
        render = self._compiled(today or self._date)[0]["tool_use" if chat.tools else "default"]
        try:
            return render(chat.form.chat(chat.messages), chat.form.tools(chat.tools), is_prompt, chat.variables)
        except RecordError:
            return ""

    def _trained_text(self, chat: ChatPrompt) -> str:
        """The prompt as a row's ids decode. SentencePiece adds spaces, to each part of a built-in layout too."""
        text = self.served_text(chat)
        if not (self._layout and text):
            return self.decode(self.encode(text))
        system = chat.messages[0].text if chat.messages[0].role == "system" else None
        *history, query = [said.text for said in chat.messages[system is not None :]] or [""]
        if len(history) % 2:
            return ""
        pairs = list(zip(history[::2], history[1::2], strict=True))
        return self.decode(self._layout.encode_oneturn(self._tokenizer, query, "", pairs, system)[0])

    def _candidates(self, escaped: str) -> Iterator[ChatPrompt]:
        """No chat may end with an answer, since llama.cpp would go on with that one."""
        for choice, variables in enumerate(self._choices):
            grammar = self._grammar(choice)
            for messages, tools in islice(grammar.readings(escaped), _MOST_READINGS):
                if messages and messages[-1].role != "assistant":
                    for form in self._forms["tool_use" if tools else "default"]:
                        chat = ChatPrompt(messages, tools, variables, form, not tools and grammar.lists_tools(escaped))
                        yield from [chat] if _with_ids(chat) is chat else [_with_ids(chat), chat]

    def _is_served_as(self, chat: ChatPrompt, text: str) -> bool:
        served = self.served_text(chat)
        return served == text or (_is_alike(served, text) and _ends_as(self._trained_text(chat), text))

    def _is_written_as(self, chat: ChatPrompt, text: str) -> bool:
        """Where a template's chats do not go on as its served prompts end, the row has the chat's text."""
        answered = self._render(replace(chat, messages=[*chat.messages, EscapedMessage("assistant", ANSWER)]), False)
        before = answered.rpartition(ANSWER)[0]
        return _is_alike(before, text) and _ends_as(self.decode(self.encode(before)), text)

    def _escaped(self, prompt: list[int]) -> str:
        """Its text, with stand-ins for the control tokens that are spelled out in ordinary ones."""
        stream = DecodeStream(skip_special_tokens=False)
        runs = [
            (is_control, "".join(stream.step(self._core, number) or "" for number in run))
            for is_control, run in groupby(prompt, key=self._control_ids.__contains__)
        ]
        return "".join(text if is_control else self._controls.escape(text) for is_control, text in runs)

    @cached_property
    def _control_ids(self) -> set[int]:
        return set(map(self._core.token_to_id, self._controls.tokens))


def _with_ids(chat: ChatPrompt) -> ChatPrompt:
    """A server wants calls and results linked by ids, which most templates do not write."""
    has_ids = all("id" in call for said in chat.messages for call in said.calls)
    return chat if has_ids else replace(chat, form=replace(chat.form, linked=True))


def _is_alike(written: str, text: str) -> bool:
    """But for white space. This spares tokenizing a reading that is plainly wrong."""
    return "".join(written.split()) == "".join(text.split())


def _ends_as(written: str, text: str) -> bool:
    """A trained prompt lacks its last white space where the answer's first token took that in."""
    return written.startswith(text) and not written.removeprefix(text).strip()


def _layout_of(template: Any) -> Template | None:
    """The recipe's template, if it is tokenized piece by piece."""
    if isinstance(template, dict):
        return Template.model_validate(template)
    return get_template(template) if template in template_names() else None
