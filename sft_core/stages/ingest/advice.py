"""What to tell the user about an unused field, or an object that fits no schema. No advice beats wrong advice."""

import difflib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from sft_core.data.ledger import as_yaml
from sft_core.errors import RecordError
from sft_core.stages.ingest.languages import language_name
from sft_core.stages.ingest.paths import first_step, value_at
from sft_core.stages.ingest.schemas.matching import Match, Matcher
from sft_core.stages.ingest.schemas.messages import ROLE_KEYS, is_chat, is_message
from sft_core.stages.ingest.schemas.nesting import lists_of_objects, records_at
from sft_core.stages.ingest.schemas.unused import is_metadata, may_be_content, words_of
from sft_core.stages.ingest.values import as_cell, plain_name, structure_in

WouldRead = Callable[[Any, dict[str, str]], bool]
_ASKS = {"question", "prompt", "instruction", "query", "problem", "input", "inputs", "request", "user", "human", "q"}
_ANSWERS = {"answer", "answers", "response", "output", "outputs", "completion", "reply", "target", "targets", "a"}
_ANSWERS |= {"solution", "truth", "summary", "label", "gold", "assistant", "result", "highlights", "reference", "ideal"}
_THOUGHTS = {"cot", "reasoning", "thinking", "thought", "thoughts", "rationale", "explanation", "analysis"}
_NOT_ANSWERS = {"rejected", "non", "wrong", "incorrect", "negative", "bad", "distractor", "worse", "losing"}
_VERDICTS = {"score", "rating", "reward", "rank", "quality", "correct", "correctness", "helpfulness", "safe", "votes"}
_OPTION = re.compile(r"(?i)((option|choice)[ _]?)?[a-e]|(option|choice)[ _]?\d")
_TRANSCRIPT = re.compile(r"(?im)^[^\w\n]*(assistant|gpt|bot):")
_DEEPEST, _WIDEST = 4, 12


def is_row_number(name: str, value: Any) -> bool:
    """pandas writes its index as a column with no name."""
    return name.startswith("Unnamed: ") and str(value).strip().isdecimal()


def for_unused(path: str, value: Any, keys: list[str], match: Match) -> str:
    """The setting that would use a field."""
    words, name = _words(path), as_yaml(path)
    if match.name == "text":
        text = as_yaml(match.keys["text"])
        prompt, completion = (name, text) if words & _ASKS else (text, name)
        return f"The text is trained whole. For a chat, set columns: {{prompt: {prompt}, completion: {completion}}}."
    if words & (_VERDICTS | _NOT_ANSWERS | {"label"}) or path in match.labels or isinstance(value, bool):
        return f"It may be a label, and every record is trained. To filter by it, set where: {_condition(path, value)}."
    if match.name == "parallel":
        return f"If it is a side of the text, set columns: {{src: {name}}} or {{trg: {name}}}."
    for field, hints in (
        ("reasoning", _THOUGHTS),
        ("system", {"system"}),
        ("tools", {"tools", "functions", "function"}),
    ):
        if words & hints:
            return f"If it is the {field}, set columns: {{{field}: {name}}}."
    if not match.schema.takes_prompt:
        is_text = not isinstance(structure_in(value), dict | list)
        return f"If the model needs it, set columns: {{system: {name}}}." if is_text else "Only the chat is trained."
    if words & _ANSWERS and match.name != "preference" and not _OPTION.fullmatch(path):
        return f"If it is the answer, set columns: {{completion: {name}}}."
    return f"If the model needs it, set prompt: {json.dumps(_prompt_with(path, keys, match), ensure_ascii=False)}."


def _condition(path: str, value: Any) -> str:
    """One that keeps the records like this one."""
    name = path if re.fullmatch(r"\w+(\.\w+)*", path) else '"' + path.replace('"', '""') + '"'
    text = str(as_cell(value, needs_spelling=False))[:40]
    if isinstance(value, dict | list):
        condition = f"{name} is not null"
    elif re.fullmatch(r"true|false|-?[\d.]+", text):
        condition = f"{name} {'=' if isinstance(value, bool) else '>='} {text}"
    else:
        condition = f"{name} = '" + text.replace("'", "''") + "'"
    return json.dumps(condition, ensure_ascii=False)


def _prompt_with(path: str, keys: list[str], match: Match) -> str:
    """The columns of the user turn and this one, in the file's order. One option brings the others."""
    options = [key for key in keys if _OPTION.fullmatch(key)] if _OPTION.fullmatch(path) else []
    used = [*match.prompt_keys.values(), *(match.keys.get(field) for field in ("prompt", "input", "dialogue"))]
    names = list(dict.fromkeys([path, *options, *filter(None, used)]))
    names.sort(key=lambda name: keys.index(root) if (root := first_step(keys, name)[0]) else len(keys))
    return "\n".join(f"{name}. {{{name}}}" if name in options else f"{{{name}}}" for name in names)


def for_unknown(value: dict[str, Any], matcher: Matcher, would_read: WouldRead) -> RecordError:
    shape = shape_of(value)
    if absent := [name for name in [*matcher.columns.values(), *matcher.placeholders] if value_at(value, name) is None]:
        close = difflib.get_close_matches(absent[0], [path for path, _ in _fields(value, "", 0)], n=1)
        guess = f' Did you mean "{close[0]}"?' if close else ""
        return RecordError("missing_field", f'the settings name "{absent[0]}", but the record is {shape}.{guess}')
    if matcher.placeholders:
        answers = [path for path in _texts(value) if path not in matcher.placeholders]
        remedy = f" Map it with columns: {{completion: {as_yaml(answers[0])}}}." if len(answers) == 1 else ""
        return RecordError("missing_field", f"the prompt needs a completion, and the record is {shape}.{remedy}")
    remedy = _remedy(value, would_read)
    return RecordError("unknown_schema", f"no known schema has the shape {shape}.{remedy}")


def _remedy(value: dict[str, Any], would_read: WouldRead) -> str:
    if is_message(value):
        return " It is one message, and a record must hold a whole chat."
    if all(len(key.split()) > 2 or key.rstrip().endswith((".", "?", "。")) for key in value) and value:
        return ' If its first line is no header, set header: false, and map the columns "1", "2" and so on.'
    if columns := _working_columns(value, would_read):
        flags = " ".join(f"--column '{field}={path}'" for field, path in columns.items())
        remedy = f" Map it with {_as_setting(columns)}" + (
            "." if "'" in "".join(columns.values()) else f", or {flags}."
        )
        if "src" in columns:
            src, trg = map(_language_of, columns.values())
            remedy += f" Set src_lang: {src} and trg_lang: {trg} too."
        return remedy
    return _remedy_by_records(value, would_read)


def _remedy_by_records(value: dict[str, Any], would_read: WouldRead) -> str:
    options = {}
    for path in lists_of_objects(value):
        if _has_word(path, _NOT_ANSWERS | _ANSWERS | {"choices", "options"}):
            continue
        inner = next(records_at(value, path), None)
        if would_read(inner, {}):
            options[path] = f"records: {as_yaml(path)}"
        elif isinstance(inner, dict) and (columns := _working_columns(inner, would_read)):
            options[path] = f"records: {as_yaml(path)} and {_as_setting(columns)}"
    innermost = [text for path, text in options.items() if not any(other.startswith(f"{path}.") for other in options)]
    return f" Set {', or '.join(innermost[:3])}." if innermost else ""


def _as_setting(columns: dict[str, str]) -> str:
    return "columns: {" + ", ".join(f"{field}: {as_yaml(path)}" for field, path in columns.items()) + "}"


def _working_columns(value: dict[str, Any], would_read: WouldRead) -> dict[str, str] | None:
    return next((columns for columns in _guesses(value) if would_read(value, columns)), None)


def _guesses(value: dict[str, Any]) -> Iterator[dict[str, str]]:
    chats = [path for path, item in _fields(value, "", 0) if is_chat(item) and not _has_word(path, _NOT_ANSWERS)]
    texts = _texts(value)
    answers = [path for path in texts if _has_word(path, _ANSWERS)]
    answers = [path for path in answers if not _has_word(path, {"label"})] or answers
    if len(chats) == 1:
        if _ends_with_answer(value, chats[0]):
            yield {"messages": chats[0]}
        elif len(answers) == 1:
            yield {"prompt": chats[0], "completion": answers[0]}
    elif not chats:
        yield from _guesses_from_texts(texts, answers)


def _guesses_from_texts(texts: list[str], answers: list[str]) -> Iterator[dict[str, str]]:
    questions = [path for path in texts if _has_word(path, _ASKS) and path not in answers]
    if len(texts) == 2 and all(map(_language_of, texts)):
        yield {"src": texts[0], "trg": texts[1]}
    elif len(answers) == len(questions) == 1:
        yield {"prompt": questions[0], "completion": answers[0]}
    elif len(texts) == 2 and len(answers) < 2 and len(questions) < 2:
        prompt, completion = sorted(texts, key=lambda path: (path in answers) - (path in questions))
        yield {"prompt": prompt, "completion": completion}
    elif len(texts) == 1 and not (answers or questions):
        yield {"text": texts[0]}


def _ends_with_answer(value: dict[str, Any], path: str) -> bool:
    last = structure_in(value_at(value, path))[-1]
    return all(plain_name(last.get(key)) not in ("user", "human", "prompter") for key in ROLE_KEYS)


def _texts(value: dict[str, Any]) -> list[str]:
    """The paths that may hold a prompt or a good answer."""
    found = []
    for path, item in _fields(value, "", 0):
        name = path.removesuffix(".0").rpartition(".")[2]
        if _has_word(path, _NOT_ANSWERS | _VERDICTS | {"system"}) or is_metadata(name):
            continue
        is_text = isinstance(item, str) and may_be_content(item) and not is_row_number(path, item)
        is_text = is_text and not _TRANSCRIPT.search(item)
        if is_text or (type(item) in (int, float) and _has_word(path, _ANSWERS - {"label"})):
            found.append(path)
    return found


def field_paths(value: dict[str, Any]) -> list[str]:
    return [*value, *(path for path, _ in _fields(value, "", 0))]


def _fields(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The paths to all values. They enter a list only where it holds answers, or the lines of a translation."""
    value = structure_in(value)
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}" if path else key, depth + 1)
    elif not isinstance(value, list) or not value or is_chat(value):
        yield path, value
    elif _has_word(path.rpartition(".")[2], _ANSWERS):
        yield from _fields(value[0], f"{path}.0", depth + 1)
    elif isinstance(value[0], dict):
        yield from ((inner, item) for inner, item in _fields(value[0], path, depth) if _language_of(inner))


def _words(path: str) -> set[str]:
    """In both ways, since CoT is one word and answerKey is two."""
    return {*words_of(path), *words_of(path.lower())}


def _has_word(path: str, words: set[str]) -> bool:
    return not words.isdisjoint(_words(path))


def _language_of(path: str) -> str | None:
    """For a name such as fr, or ja_sentence."""
    name = path.rpartition(".")[2]
    first = (words_of(name) or [""])[0]
    return language_name(name) or (language_name(first) if len(first) == 2 else None)


def shape_of(value: Any, depth: int = 0) -> str:
    """Such as {id, data: [{question, answers: […]}]}."""
    if isinstance(value, list):
        return f"[{shape_of(value[0], depth + 1) or '…' if value and depth < _DEEPEST else '…'}]"
    if not isinstance(value, dict):
        return ""
    if depth >= _DEEPEST:
        return "{…}"
    inner = [(key[:30], shape_of(item, depth + 1)) for key, item in list(value.items())[:_WIDEST]]
    names = [f"{key}: {shape}" if shape else key for key, shape in inner]
    text = ", ".join(names if len(value) <= _WIDEST else [*names, "…"])
    return f"{{{text if len(text) < 240 else text[:240] + '…'}}}"
