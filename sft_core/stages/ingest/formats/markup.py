"""Reads records that people write by hand: YAML, XML, and a table in Markdown. Each value stays text."""

import re
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

import yaml

from sft_core.errors import RecordError, SftError, first_line
from sft_core.stages.ingest.formats.tables import check_names, named_cells
from sft_core.stages.ingest.formats.texts import limited_lines
from sft_core.stages.ingest.schemas.messages import is_chat, is_message
from sft_core.stages.ingest.values import MAX_DEPTH, MAX_RECORD_BYTES, Item, too_deep, too_large

MAX_YAML_BYTES = 16 << 20
MARKDOWN_RULE = re.compile(r"\s*+\|?(?:\s*+:?-++:?\s*+(?:\||\Z))++\s*+")
_CELL_EDGE = re.compile(r"(?<!\\)\|")
_LINE_BREAK = re.compile(r"<br ?/?>")


class _TextLoader(yaml.SafeLoader):
    """YAML would read the answers No and 1.50 as false and 1.5."""


for _kind in ("bool", "int", "float", "timestamp", "binary", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml(stream: IO[str], name: str) -> Iterator[Item]:
    text, number = stream.read(MAX_YAML_BYTES + 1), 0
    if len(text) > MAX_YAML_BYTES:
        raise SftError(f"{name} is over {MAX_YAML_BYTES >> 20} MiB, the limit for YAML. Convert it to JSON Lines.")
    try:
        documents = list(yaml.load_all(text, _TextLoader))
        if _size(documents, {}) > MAX_RECORD_BYTES:
            raise SftError(f"{name}: its aliases repeat over {MAX_RECORD_BYTES >> 20} MiB. Convert it to JSON Lines.")
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or first_line(error)
        where = f"{name}:{mark.line + 1}" if mark else name
        raise SftError(f"{where}: not valid YAML: {problem}. Fix it, name its encoding, or set format: text.") from None
    for document in documents:
        for value in document if isinstance(document, list) and not is_chat(document) else [document]:
            if value is not None:
                number += 1
                yield number, _as_record(value), _size(value, {})


def _as_record(value: Any) -> Any:
    if isinstance(value, dict | list):
        return _with_text_keys(value)
    return RecordError("not_an_object", "it is a bare value. Write a mapping for a record, or set format: text.")


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list | tuple | set) else value


def _size(value: Any, known: dict[int, int]) -> int:
    """With all aliases written out, in a time that does not depend on that."""
    if not isinstance(value, dict | list | tuple):
        return len(str(value))
    if id(value) not in known:
        known[id(value)] = 1 + sum(
            _size(item, known) for item in (value.values() if isinstance(value, dict) else value)
        )
    return known[id(value)]


def read_xml(stream: IO[Any], name: str) -> Iterator[Item]:
    """Each child of the root is a record, whose attributes and children are its fields."""
    number, parents = 0, list[ElementTree.Element]()
    try:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start":
                parents.append(element)
                continue
            parents.pop()
            if len(parents) == 1:
                number += 1
                yield number, *_xml_record(element)
                parents[0].clear()
    except (ElementTree.ParseError, ValueError) as error:
        raise SftError(f"{name} is not valid XML: {error}. Fix it, or set format: text.") from None


def _xml_record(element: ElementTree.Element) -> tuple[Any, int]:
    size = sum(len(inner.text or "") for inner in element.iter())
    try:
        value = too_large() if size > MAX_RECORD_BYTES else _xml_value(element, 0)
    except RecordError as error:
        return error, 0
    except RecursionError:
        return too_deep(), 0
    return {tag_of(element): value} if _needs_a_name(value) else value, size


def _needs_a_name(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and not is_chat(value))


def _xml_value(element: ElementTree.Element, depth: int) -> Any:
    """An element that holds text is that text, with any tags in it. Children of one name are a list."""
    if depth > MAX_DEPTH:
        raise too_deep()
    attributes = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
    if not len(element) or any((text or "").strip() for text in (element.text, *(child.tail for child in element))):
        text = "".join([element.text or "", *(ElementTree.tostring(child, "unicode") for child in element)]).strip()
        is_whole = depth == 0 or not text or is_message(attributes | {"text": text})
        return attributes | ({"text": text} if text else {}) if attributes and is_whole else text
    children: dict[str, list[Any]] = {}
    for child in element:
        children.setdefault(tag_of(child), []).append(_xml_value(child, depth + 1))
    if len(children) == 1 and not attributes and len(element) > 1:
        return next(iter(children.values()))
    return attributes | {tag: values if len(values) > 1 else values[0] for tag, values in children.items()}


def tag_of(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def read_markdown(stream: IO[str], name: str) -> Iterator[Item]:
    """The rows of its tables. A header is the line above a rule of dashes."""
    names, held = list[str](), None
    for number, line in enumerate(limited_lines(stream, name), 1):
        if held and "|" in line and MARKDOWN_RULE.fullmatch(line):
            names, held = _cells(held[1]), None
            check_names(names, f"{name}:{number - 1}")
            continue
        if held:
            yield _markdown_row(*held, names)
        is_decoration = not line.strip("| \t") or line.startswith(("#", "```"))
        held = None if is_decoration or not (names or "|" in line) else (number, line)
    if held:
        yield _markdown_row(*held, names)


def _markdown_row(number: int, line: str, names: list[str]) -> Item:
    cells = _cells(line)
    if len(cells) != len(names):
        detail = f"the line has {len(cells)} cells, and the header has {len(names)}. Write a | inside a cell as \\|."
        return number, RecordError("invalid_row", detail), 0
    return number, named_cells(names, cells), len(line)


def _cells(line: str) -> list[str]:
    cells = _CELL_EDGE.split(line.strip().removeprefix("|"))
    cells = cells if cells[-1] else cells[:-1]
    return [_LINE_BREAK.sub("\n", cell.strip().replace("\\|", "|")) for cell in cells]
