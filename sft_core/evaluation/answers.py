"""Takes an answer apart into its reasoning, its text and its tool calls.

The markers of each are learnt from the chat template, by rendering answers of sentinels.
"""

import datetime
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sft_core.errors import RecordError, SftError
from sft_core.evaluation.call_syntax import HERMES, KEY, NAME, TAG, VALUE, CallSyntax
from sft_core.evaluation.call_syntax import Call as Call
from sft_core.stages.encode.templates.endings import Stops
from sft_core.stages.encode.templates.forms import EscapedMessage
from sft_core.stages.encode.templates.jinja import JinjaSource, Renderer
from sft_core.stages.encode.templates.markup import shared_start
from sft_core.stages.encode.templates.probe import ANSWER, ASK, OTHER, Probe, tool
from sft_core.stages.encode.tokens.controls import Controls


@dataclass(frozen=True)
class Answer:
    text: str
    """All of it, as the model writes it, without its stop token and the white space at its edges."""
    content: str
    """Without reasoning and calls."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    stopped: bool = True
    """False if it was cut off."""


class _Block(NamedTuple):
    opener: str
    closer: str


_THINK = _Block("<think>", "</think>")
"""Datasets spell it out, and any template passes it on."""
_UNRENDERED = (_THINK, _Block("<|channel>thought", "<channel|>"))
"""Templates may know these and yet drop the reasoning of every chat, so that no render shows it."""


class _Renders(NamedTuple):
    """What a template writes after a question. Each is empty if it has no such answer."""

    served: str = ""
    plain: str = ""
    thinking: str = ""
    calling: str = ""
    literals: str = ""


class AnswerReader:
    """Reads answers in the syntax of one tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        renders = _render(tokenizer)
        known = [block for block in _UNRENDERED if block.closer in renders.literals]
        self._own_thoughts = [_thought_block(renders)] if renders.thinking else known
        tags = set(TAG.findall(renders.served + renders.plain + renders.thinking))
        self._calls = CallSyntax.learn(renders.calling, tags) if renders.calling else HERMES

        # Some put the text in a block too, which the model opens: a channel of gpt-oss, or Command R's response.
        before, _, after = renders.plain.partition(ANSWER)
        opener = "".join(TAG.findall(before[len(shared_start(before, renders.served)) :])[-1:])
        self._text_opener = "" if any(opener == block.closer for block in self._own_thoughts) else opener
        self._endings = TAG.findall(after) + TAG.findall(renders.calling)[-1:]
        self._tags = Controls(tags).pattern

    @property
    def has_reasoning(self) -> bool:
        """Whether the template has a place for it."""
        return bool(self._own_thoughts)

    def read(self, text: str, prompt: str, stopped: bool = True) -> Answer:
        """The prompt may have opened the reasoning."""
        text = text.strip()
        reasoning, rest = self._split_reasoning(text, prompt.rstrip(), stopped)
        rest, calls = self._calls.split(rest.strip())
        if self._text_opener and (calls or self._text_opener in rest):
            blocks = rest.split(self._text_opener)[1:]
            rest = "\n".join(self._tags.split(block, maxsplit=1)[0] for block in blocks)
        for tag in reversed(self._endings):  # A template may write more of these than the stop token.
            rest = rest.rstrip().removesuffix(tag)
        return Answer(text, rest.strip(), reasoning.strip(), calls, stopped)

    def _split_reasoning(self, text: str, prompt: str, stopped: bool) -> tuple[str, str]:
        """Only the start of an answer can be reasoning. Later on, the tag is being talked about."""
        for opener, closer in (*self._own_thoughts, _THINK):
            head, opened, tail = text.partition(opener)
            if opened and not self._tags.sub("", head).strip():
                reasoning, _, rest = tail.partition(closer)
                return reasoning, rest
            reasoning, closed, rest = text.partition(closer)
            # A template that has no place for it leaves the block open in the reference too.
            if (prompt.endswith(opener) and (closed or not stopped)) or (closed and not reasoning):
                return reasoning, rest
        return "", text


def _thought_block(renders: _Renders) -> _Block:
    """It opens at the last tag before the reasoning, or at the word that tells that tag from the answer's."""
    before, _, after = renders.thinking.partition(OTHER)
    shared = shared_start(before, renders.plain)
    word = max(map(shared.rfind, "> ]\n")) + 1
    last_tag = [tag.start() for tag in TAG.finditer(before)][-1:]
    between = after.partition(ANSWER)[0]
    return _Block(before[min([word, *last_tag]) :].strip(), "".join(TAG.findall(between)[:1]) or between.strip())


def _render(tokenizer: Any) -> _Renders:
    templates = tokenizer.chat_template or {}
    named = templates if isinstance(templates, dict) else {"default": templates}
    source, eos = named.get("tool_use") or named.get("default", ""), tokenizer.eos_token or ""
    try:
        render = Renderer(JinjaSource(source, dict(tokenizer.special_tokens_map), datetime.date.today()))
        controls = Controls(token.content for token in tokenizer.added_tokens_decoder.values())
        traits = Probe(render, Stops(controls, eos, tokenizer.bos_token, None)).traits()
    except SftError:  # A dataset of plain text needs no template, nor one that works.
        return _Renders()
    form = replace(traits.form, linked=True)

    def after_question(*answer: EscapedMessage, needs: str = "") -> str:
        for tools in (form.tools([tool(NAME, "A tool.")]), form.tools(None)):
            try:
                text = render(form.chat([EscapedMessage("user", ASK), *answer]), tools, not answer).rpartition(ASK)[2]
            except RecordError:
                continue
            return text if needs in text else ""
        return ""

    call = {"type": "function", "function": {"name": NAME, "arguments": {KEY: VALUE}}}
    as_olmo = EscapedMessage("assistant", "", other={"function_calls": f'{NAME}({KEY}="{VALUE}")'})
    return _Renders(
        served=after_question(),
        plain=after_question(EscapedMessage("assistant", ANSWER)),
        thinking=after_question(EscapedMessage("assistant", ANSWER, thought=OTHER), needs=OTHER),
        calling=after_question(EscapedMessage("assistant", "", calls=[call]) if traits.calls else as_olmo, needs=VALUE),
        literals=render.literals(),
    )
