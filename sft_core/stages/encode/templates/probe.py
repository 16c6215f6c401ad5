"""Finds the form that a Jinja template takes and how it ends a turn, by rendering chats of sentinels.

Nothing here decides whether a record is kept. `checks` does, on the record's own rows.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from sft_core.data.records import Tools
from sft_core.errors import RecordError, SftError
from sft_core.stages.encode.templates.builtin import template_choices
from sft_core.stages.encode.templates.endings import Ending, Stops
from sft_core.stages.encode.templates.forms import THOUGHT_KEYS, EscapedMessage, Form
from sft_core.stages.encode.templates.jinja import Renderer
from sft_core.stages.encode.templates.markup import TAG_OR_WORD, holds_words, shared_end, shared_start

ASK, ANSWER, AGAIN, OTHER = "ZqAskZq", "ZqAnswerZq", "ZqAgainZq", "ZqOtherZq"
_SENTINEL = re.compile("Zq|zq_")
_ROLES = frozenset(("system", "user", "assistant", "tool"))
_RESULT_ROLES = ("tool", "ipython", "observation", "function", "tool_response", "environment")
_GARBLED = re.compile(r"""['"]type['"]: ['"](text|thinking)|'x': '|\\"x\\":""")
"""Parts that are printed as they come, and arguments as Python writes them or in JSON twice."""
_ASKED, _ANSWERED = EscapedMessage("user", ASK), EscapedMessage("assistant", ANSWER)


def tool(name: str, description: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(name: str, value: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": {"x": value}}}


_TOOLS = [tool("zq_tool", "ZqToolZq")]
_CALLING = EscapedMessage("assistant", "", calls=[call("zq_tool", ANSWER)])


@dataclass(frozen=True)
class Traits:
    form: Form
    other_forms: list[Form]
    """Those that it takes too, for a record that the first does not suit."""
    written: list[str]
    """The control tokens that it can write."""
    ending: Ending
    call_ending: Ending
    prompt: str
    """What it adds to a chat to have it answered."""
    header: str
    """As much of that as also opens an answer in a chat."""
    unserved_headers: dict[str, str]
    """By the kind of message before an answer: the header that the chat has there, where the served prompt lacks it."""
    footers: list[str]
    """The ways to recognize a message of its own with which it ends every chat, from the surest."""
    end_of_thought: str | None
    system: bool
    calls: bool
    results: bool
    written_calls: bool
    """Whether it prints OLMo's `function_calls`."""


class Probe:
    def __init__(self, render: Renderer, stops: Stops) -> None:
        self._render, self._stops = render, stops
        self._tools: Tools = None
        self._footers: list[str] = []
        self._form = self._plain_form()

    def traits(self) -> Traits:
        system = self._adopt(self._either_content("system"), EscapedMessage("system", OTHER), _ASKED, _ANSWERED)
        if "developer" in self._render.literals():
            self._adopt(
                [replace(self._form, developer_role="developer")], EscapedMessage("developer", OTHER), _ASKED, _ANSWERED
            )
        call_forms = self._adopt_tool_forms()
        results = self._adopt_result_form(bool(call_forms))
        other_forms = self._adopt_thought_form()
        if len({form.arguments_as_text for form in call_forms}) > 1:
            other_forms.append(replace(self._form, arguments_as_text=not self._form.arguments_as_text))
        self._footers = self._find_footers(system)

        asked, served, last = self._text(_ASKED), self._text(_ASKED, prompt=True), self._text(_ASKED, _ANSWERED)
        longer = self._text(_ASKED, _ANSWERED, EscapedMessage("user", AGAIN), prompt=True)
        final_tokens = [self._stops.controls.pattern.findall(text)[-1:] for text in (asked, last)]
        always_prompts = asked == served and final_tokens[0] == final_tokens[1]
        before = _after(ASK, last).partition(ANSWER)[0] if always_prompts else None
        ending = self._stops.of_answer(_after(ANSWER, last), _after(ANSWER, longer), before)
        prompt = served[len(shared_start(asked, served)) :].lstrip()
        header = shared_start(prompt, last[len(shared_start(asked, served)) :].lstrip()).strip()
        return Traits(
            form=self._form,
            other_forms=other_forms,
            written=sorted(
                set(self._stops.controls.pattern.findall("\0".join([self._render.literals(), last, longer])))
            ),
            ending=ending,
            call_ending=self._call_ending(ending, header) if call_forms else ending,
            prompt=prompt,
            header=header,
            unserved_headers=self._unserved_headers(prompt, _after(ASK, last).partition(ANSWER)[0]),
            footers=_footer_openings(self._footers, prompt),
            end_of_thought=self._end_of_thought(asked),
            system=system,
            calls=bool(call_forms),
            results=results,
            written_calls=OTHER in self._text(_ASKED, replace(_ANSWERED, other={"function_calls": OTHER})),
        )

    def _plain_form(self) -> Form:
        """A template for tool use may need tools to render anything."""
        problems = []
        roles = frozenset[str](), _ROLES, _ROLES - {"assistant"}
        for needs_thought, tools, in_parts in product((False, True), (None, [], _TOOLS), roles):
            form = Form(in_parts, needs_thought=needs_thought, no_tools_is_empty=tools == [])
            try:
                text = self._render(form.chat([_ASKED, _ANSWERED]), tools)
            except RecordError as error:
                problems.append(error.detail.partition(": ")[2].rstrip("."))
                continue
            if text.count(ANSWER) == 1 and ASK in text.partition(ANSWER)[0] and not _GARBLED.search(text):
                self._tools = tools
                return form
            problems.append("it does not write each message's text once")
        remedy = f"Use {template_choices()}"
        raise SftError(f"The chat template cannot lay out a question and its answer: {problems[0]}. {remedy}.")

    def _text(
        self, *chat: EscapedMessage, form: Form | None = None, prompt: bool = False, with_tools: bool = False
    ) -> str:
        """Without its footer, once that is known. Empty if the template refuses the chat."""
        form = replace(form or self._form, linked=True)
        has_tools = with_tools or any(said.calls for said in chat)
        try:
            text = self._render(form.chat(list(chat)), form.tools(_TOOLS if has_tools else self._tools), prompt)
        except RecordError:
            return ""
        for footer in self._footers:
            if footer in text:
                return "".join(text.rsplit(footer, 1))
        return text

    def _working(self, forms: Iterable[Form], *chat: EscapedMessage, sentinel: str = OTHER) -> list[Form]:
        texts = [(form, self._text(*chat, form=form, prompt=chat[-1].role != "assistant")) for form in forms]
        return [form for form, text in texts if sentinel in text and not _GARBLED.search(_after(ASK, text))]

    def _adopt(self, forms: list[Form], *chat: EscapedMessage) -> bool:
        """Go on with the first of these in which the template writes OTHER, if it does in any."""
        texts = {form: self._text(*chat, form=form) for form in forms}
        working = [form for form, text in texts.items() if OTHER in text and not _GARBLED.search(text)]
        self._form = working[0] if working else self._form
        return bool(working)

    def _either_content(self, role: str) -> list[Form]:
        return [self._form, replace(self._form, in_parts=self._form.in_parts ^ {role})]

    def _adopt_tool_forms(self) -> list[Form]:
        """Returns the forms in which it writes a call."""
        for form in (self._form, replace(self._form, bare_tools=True)):
            if "ZqToolZq" in self._text(_ASKED, form=form, prompt=True, with_tools=True):
                self._form = form
                break
        options = product((False, True), repeat=3)
        forms = [replace(self._form, bare_calls=a, omits_empty_text=b, arguments_as_text=c) for a, b, c in options]
        working = self._working(forms, _ASKED, _CALLING, sentinel=ANSWER)
        working = [form for form in working if "zq_tool" in _after(ASK, self._text(_ASKED, _CALLING, form=form))]
        self._form = working[0] if working else self._form
        return working

    def _adopt_result_form(self, has_calls: bool) -> bool:
        roles = [role for role in _RESULT_ROLES if role == "tool" or role in self._render.literals().split("\0")]
        forms = [replace(form, result_role=role) for role in roles for form in self._either_content("tool")]
        working = self._working(forms, _ASKED, _CALLING if has_calls else _ANSWERED, EscapedMessage("tool", OTHER))
        self._form = working[0] if working else self._form
        return bool(working)

    def _adopt_thought_form(self) -> list[Form]:
        """Returns the other forms that work, if only beside a call."""
        # Any template passes a <think> block on. That is a place for reasoning only if it has heard of one.
        inline = "inline" if "think>" in self._render.literals() else "as typed"
        forms = [replace(self._form, thought=name) for name in (*THOUGHT_KEYS, "parts", inline)]
        answer = replace(_ANSWERED, thought=OTHER, as_typed=f"<think>{OTHER}</think>{ANSWER}")
        working = self._working(forms, _ASKED, answer)
        working.sort(key=lambda form: self._text(_ASKED, answer, form=form).count(OTHER) > 1)
        self._form = working[0] if working else self._form
        working += self._working(forms, _ASKED, replace(_CALLING, thought=OTHER))
        return [form for form in dict.fromkeys(working) if form != self._form]

    def _find_footers(self, has_system: bool) -> list[str]:
        """Command R+'s template for tools has one. It may depend on the tools and the system prompt."""
        openings = [[], [EscapedMessage("system", "ZqSystemZq")]] if has_system else [[]]
        found = {self._footer([*opening, _ASKED], tools) for opening in openings for tools in (False, True)}
        return sorted(found - {""}, key=lambda footer: (-len(footer), footer))

    def _footer(self, asking: list[EscapedMessage], with_tools: bool) -> str:
        """What ends a chat alike after a question and after an answer, and is not there when the chat goes on."""
        chats = asking, [*asking, _ANSWERED], [*asking, _ANSWERED, EscapedMessage("user", AGAIN)]
        asked, answered, longer = (self._text(*chat, with_tools=with_tools) for chat in chats)
        if _after(ASK, answered).startswith(_after(ASK, asked)):
            return ""
        last, middle = _after(ANSWER, answered), _after(ANSWER, longer).partition(AGAIN)[0]
        alike, own = shared_end(_after(ASK, asked), last), shared_start(last, middle)
        extra = last[len(own) :]
        if not alike.strip() or not (holds_words(extra) or len(TAG_OR_WORD.findall(extra)) > 1):
            return ""  # Phi-3 ends a chat with EOS alone.
        # `own` may have the token that closes the answer, and then the one that opens any turn.
        served = self._text(*asking, prompt=True, with_tools=with_tools)
        prompt, start = served[len(shared_start(asked, served)) :], min(len(last) - len(alike), len(own))
        for number, token in enumerate(self._stops.controls.pattern.finditer(own)):
            if not self._stops.knows(token[0]) and prompt.lstrip().startswith(token[0]):
                start = token.start()
                break
            if not number or self._stops.knows(token[0]):
                start = max(start, token.end())
        return last[start:].lstrip()

    def _unserved_headers(self, prompt: str, before_answer: str) -> dict[str, str]:
        """Some templates prompt only after a user message. Some also close a turn only when another follows."""
        marks = [piece for piece in TAG_OR_WORD.findall(prompt) if piece in before_answer]
        histories = {
            "assistant": [_ASKED, EscapedMessage("assistant", OTHER)],
            "call": [_ASKED, replace(_CALLING, calls=[call("zq_tool", OTHER)])],
            "tool": [_ASKED, _CALLING, EscapedMessage("tool", OTHER)],
            "system": [_ASKED, _ANSWERED, EscapedMessage("system", OTHER)],
        }
        found = {}
        for kind, history in histories.items() if marks else ():
            served = _after(OTHER, self._text(*history, prompt=True))
            chat = _after(OTHER, self._text(*history, EscapedMessage("assistant", AGAIN))).partition(AGAIN)[0]
            before, mark, after = chat.removeprefix(served).rpartition(marks[-1])
            if chat.startswith(served) and mark:
                found[kind] = before + mark + shared_start(after, prompt.rpartition(mark)[2])
        return found

    def _end_of_thought(self, asked: str) -> str | None:
        """None if it is what ends any message."""
        text = self._text(_ASKED, replace(_ANSWERED, thought=OTHER))
        closers = TAG_OR_WORD.findall(_after(OTHER, text).partition(ANSWER)[0])[:1]
        return closers[0] if closers and closers != TAG_OR_WORD.findall(_after(ASK, asked))[:1] else None

    def _call_ending(self, ending: Ending, header: str) -> Ending:
        last, middle = (
            self._text(_ASKED, _CALLING),
            self._text(_ASKED, _CALLING, EscapedMessage("tool", OTHER), prompt=True),
        )
        both = self._text(_ASKED, replace(_CALLING, calls=[*_CALLING.calls, call("zq_tool", AGAIN)]))
        between = _after(ANSWER, both).partition(AGAIN)[0] if AGAIN in both else ""
        is_turn_each = bool(header) and header in between
        return self._stops.of_call(
            _after(ANSWER, last), _after(ANSWER, middle), "" if is_turn_each else between, ending
        )


def _footer_openings(footers: list[str], prompt: str) -> list[str]:
    """A footer may quote the chat, so its start must do: up to a sentinel, or as far as tells it from a header."""
    fixed = [_SENTINEL.split(footer)[0] for footer in footers]
    own_headers = []
    for footer in footers:
        role = TAG_OR_WORD.search(footer, len(shared_start(prompt, footer)))
        if role and footer[0] in "<[":
            own_headers.append(footer[: role.end()])
    return [text for text in dict.fromkeys([*fixed, *own_headers]) if text.strip()]


def _after(sentinel: str, text: str) -> str:
    return text.partition(sentinel)[2]
