"""Reads text that a chat template has already rendered back into turns, so that any model's template can lay them out.

Only a text that opens as a layout does is read so. One that merely mentions a marker stays text.
"""

import re
from typing import NamedTuple

from sft_core.data.markers import BOS_MARKERS, STOP_MARKERS
from sft_core.data.records import Message


class _Layout(NamedTuple):
    header: re.Pattern[str]
    """Opens a turn. Its one group names the role."""
    is_words: bool = False
    """Whether its headers are ordinary words, which a turn may hold too."""
    alternates: bool = False
    """Whether a header counts only where its role is due."""
    may_be_prose: bool = False
    """Whether a document may be written so, as an interview or a FAQ is."""
    is_closed: bool = False
    """Whether each turn ends with a stop token. A header that follows none is then being talked about."""


class Chat(NamedTuple):
    turns: list[Message]
    may_be_prose: bool


TRANSCRIPTS = "texts that may be chats"


_LAYOUTS = (
    _Layout(re.compile(r"<\|im_start\|> ?(\w{1,20})(?:<\|im_sep\|>)?"), is_closed=True),
    _Layout(re.compile(r"<\|start_header_id\|>(\w{1,20})<\|end_header_id\|>"), is_closed=True),
    _Layout(re.compile(r"<\|start_of_role\|>(\w{1,20})<\|end_of_role\|>")),
    _Layout(re.compile(r"<start_of_turn>(\w{1,20})"), is_closed=True),
    _Layout(re.compile(r"<\|START_OF_TURN_TOKEN\|><\|([A-Z]{1,20})_TOKEN\|>")),
    _Layout(re.compile(r"(?i)<[|｜](system|user|human|prompter|assistant|bot|observation)[|｜]>:?")),
    _Layout(re.compile(r"\[(INST|/INST|SYSTEM_PROMPT)\]")),
    _Layout(re.compile(r"<(human|bot)>:")),
    _Layout(re.compile(r"(?:\A|\n\n)(Human|Assistant):"), True),
    _Layout(re.compile(r"### ?(System|Human|User|Assistant):"), True, True),
    _Layout(re.compile(r"### ?(System|Instruction|User|Input|Context|Response)(?::|(?=\r?\n|\Z))"), True, True),
    _Layout(re.compile(r"### ?(System|Instruction|Question|Input|Context|Answer|Output):"), True, True),
    _Layout(re.compile(r"### ?(指示|入力|応答)[:：]"), True, True),
    _Layout(re.compile(r"(?<![^\s>])(SYSTEM|USER|HUMAN|ASSISTANT|FUNCTION RESPONSE):"), True),
    _Layout(re.compile(r"(?im)^(System|User|Human|Assistant|AI|Bot):"), True, True, True),
    _Layout(re.compile(r"(?im)^(Q|A|问|答|问题|回答|質問)[:：]"), True, True, True),
    _Layout(re.compile(r"(?im)^(Frage|Antwort|Pregunta|Respuesta|Question|Réponse) ?:"), True, True, True),
    _Layout(
        re.compile(r"(?im)^(Question|Q|Prompt|Instruction|Input|Context|Answer|Response|Output|Completion):"),
        True,
        True,
        True,
    ),
)
_MORE = "more of the user's turn"
_ROLES = {
    **dict.fromkeys(("system", "system_prompt"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "inst", "instruction", "question", "prompt", "q", "问"), "user"),
    **dict.fromkeys(("frage", "pregunta", "问题", "質問", "指示"), "user"),
    **dict.fromkeys(("antwort", "respuesta", "réponse", "回答", "応答"), "assistant"),
    **dict.fromkeys(("input", "context", "入力"), _MORE),
    **dict.fromkeys(("assistant", "model", "gpt", "bot", "chatbot", "/inst"), "assistant"),
    **dict.fromkeys(("response", "answer", "output", "completion", "ai", "a", "答"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "function response"), "tool"),
}
_FOLLOWS = {"system": (None,), "user": (None, "system", "assistant"), _MORE: ("user",), "assistant": ("user",)}
_PREAMBLES = ("Below is an instruction", "Below is a question", "A chat between a curious", "以下は、")
"""Alpaca's and Vicuna's. They belong to the template, and not to the chat."""
_OPENING = re.compile(r"\s*+(?:[<\[]|###|\w{1,11} ?[:：]|Below is a|A chat between|以下は、)")
_LONGEST_PREAMBLE, _MOST_PARTS = 400, 3
_CLOSERS = (*STOP_MARKERS, *BOS_MARKERS, "[/SYSTEM_PROMPT]", "<|eom_id|>", "### End")
_LLAMA_DATES = re.compile(r"\ACutting Knowledge Date: .{1,30}\nToday Date: .{1,30}\s*")


def read_chat(text: str) -> Chat | None:
    """None unless it holds a question and an answer."""
    if found := _read(text):
        layout, turns = found
        if {"user", "assistant"} <= {turn.role for turn in turns if turn.content}:
            return Chat(turns if turns[-1].content else turns[:-1], layout.may_be_prose)
    return None


def read_exchange(prompt: str, answer: str) -> list[Message] | None:
    """For a prompt that was rendered up to its answer. Only that is trained."""
    found = _read(prompt)
    if found is None or found[0].may_be_prose:  # A prompt that ends with "Answer:" is what the user will send.
        return None
    layout, turns = found
    opening = turns.pop().content if turns[-1].role == "assistant" else None
    if opening is None:
        is_open = not layout.is_words and prompt.rstrip().endswith(STOP_MARKERS)
    else:
        is_open = not opening or (not layout.is_words and opening.startswith("<think>"))
    if not (is_open and any(turn.role == "user" for turn in turns)):
        return None
    if header := layout.header.match(answer.lstrip()):
        answer = answer.lstrip()[header.end() :]
    text = "\n".join(filter(None, [opening, _content(answer)]))
    return [*(turn.as_context() for turn in turns), Message("assistant", text, True)]


def _read(text: str) -> tuple[_Layout, list[Message]] | None:
    if not _OPENING.match(text):
        return None
    text = text.lstrip()
    opens_with_bos = text.startswith(BOS_MARKERS)
    for marker in BOS_MARKERS:
        text = text.removeprefix(marker).lstrip()
    readings = [(layout, turns) for layout in _LAYOUTS if (turns := _turns(text, layout, opens_with_bos))]
    # Layouts of words share headers. The right one finds the most.
    return max(readings, key=lambda found: (not found[0].is_words, len(found[1])), default=None)


def _turns(text: str, layout: _Layout, opens_with_bos: bool) -> list[Message] | None:
    has_preamble = text.startswith(_PREAMBLES)
    has_bare_system = opens_with_bos and not layout.is_words  # As DeepSeek writes it.
    first = layout.header.search(text) if has_preamble or has_bare_system else layout.header.match(text)
    if first is None or (has_preamble and first.start() > _LONGEST_PREAMBLE):
        return None
    headers = _headers(text, layout)
    if not headers:
        return None
    system = "" if has_preamble else text[: headers[0][1].start()].strip()
    turns = [Message("system", system)] if system else []
    ends = [*(header.start() for _, header in headers[1:]), len(text)]
    for (role, header), end in zip(headers, ends, strict=True):
        content = _content(text[header.end() : end])
        if role == _MORE:
            turns[-1].content = "\n".join(filter(None, [turns[-1].content, content]))
        else:
            turns.append(Message(role, content, role == "assistant"))
    return _with_system_prompt_apart(turns)


def _headers(text: str, layout: _Layout) -> list[tuple[str, re.Match[str]]]:
    """Each with its role. None at all if a role is unknown."""
    headers, last, opened_with_context, parts = [], None, False, 0
    found = list(layout.header.finditer(text))
    if layout.is_closed and any(marker in text for marker in STOP_MARKERS):
        found[1:] = [h for h in found[1:] if text[max(0, h.start() - 60) : h.start()].rstrip().endswith(_CLOSERS)]
    for header in found:
        role = _ROLES.get(header[1].lower())
        if role is None:
            return []
        if role == _MORE and last in (None, "system"):
            role, opened_with_context = "user", True
        elif role == "user" and last == "user" and opened_with_context:
            role, opened_with_context = _MORE, False
        if not layout.alternates or (last in _FOLLOWS[role] and (role != _MORE or parts < _MOST_PARTS)):
            parts = parts + 1 if role == _MORE else 1
            headers.append((role, header))
            last = "user" if role == _MORE else role
    return headers


def _content(text: str) -> str:
    """Without the markers that close it. A first line that starts on a line of its own keeps its indentation."""
    end, closes_no_tag = len(text.rstrip()), text.count("</s>") - text.count("<s>")
    while closer := next((closer for closer in _CLOSERS if text.endswith(closer, 0, end)), None):
        if closer == "</s>" and closes_no_tag <= 0:
            break
        closes_no_tag += (closer == "<s>") - (closer == "</s>")
        end -= len(closer)
        while end and text[end - 1].isspace():
            end -= 1
    return text[:end].lstrip(" ").lstrip("\r\n")


def _with_system_prompt_apart(turns: list[Message]) -> list[Message]:
    """Llama 2 writes it inside the first question, and Llama 3 puts dates before it."""
    first = turns[0]
    if first.role == "user" and first.content.startswith("<<SYS>>") and "<</SYS>>" in first.content:
        system, _, question = first.content.removeprefix("<<SYS>>").partition("<</SYS>>")
        turns[:1] = [Message("system", system.strip()), Message("user", question.strip())]
    if turns[0].role == "system":
        turns[0].content = _LLAMA_DATES.sub("", turns[0].content)
    return turns if turns[0].content or turns[0].role != "system" else turns[1:]
