"""No regular expression of the package takes more than linear time.

The patterns are found in the source. Each is tried on texts that repeat a part of what it matches, and the slowest of
these are then made so long that a linear pattern needs a twentieth of a second, and a quadratic one far over the limit.
"""

import ast
import contextlib
import importlib
import re
import signal
import time
from collections import defaultdict, deque
from functools import cache, partial
from pathlib import Path
from re import _constants as ops
from re import _parser

import pytest

import sft_core

ROOT = Path(sft_core.__file__).parent
SHORT, LONG, CPU_SECONDS = 4000, 500_000, 3
ONLY_SHORT_TEXT = {
    "cli": "options, help and our own server's log",
    "config": "settings",
    "promotion": "the names of stored files",
    "stages.ingest.files.inputs": "paths",
    "store": "the names of stored files, and a server's errors",
    "train": "the names of weights and checkpoints",
}
BUILT_AT_RUN_TIME = {
    ("config.template", "control"): "a choice of fixed strings",
    ("evaluation.serving.chat_grammar", "source"): "a fixed string, with bounded runs of digits and white space",
    ("stages.encode.targets", "re.escape"): "a choice of fixed strings",
    ("stages.encode.tokens.controls", "re.escape"): "a choice of fixed strings",
    ("stages.encode.templates.export", "values"): "a choice of fixed strings, in our own template",
    ("stages.ingest.files.layouts", ""): "they see the names of files",
    ("stages.ingest.formats.sniff", "magic"): "fixed bytes at a fixed place",
}
SEARCHES = ("search", "finditer", "findall", "split", "sub", "subn")
USES = ("match", "fullmatch", *SEARCHES)
FLAGS_AT = {"compile": 1, "sub": 4, "subn": 4, "split": 3}
CHARACTERS = "a0A \n_-.<\"'\\,é日"


@cache
def modules():
    paths = [path for folder in (ROOT, ROOT / "flows", ROOT / "tasks") for path in sorted(folder.rglob("*.py"))]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths)
    return {name: ast.parse(path.read_text()) for name, path in zip(names, paths, strict=True)}


def calls(tree):
    """Each call of the form `owner.method(…)`, as the owner's last name, the method and the call."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            yield ast.unparse(node.func.value).rpartition(".")[2], node.func.attr, node


@cache
def uses_by_name():
    """The methods that are called on each name. One that is passed around may be used in any way."""
    found = defaultdict(set)
    for node in (node for tree in modules().values() for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and node.attr in USES:
            found[getattr(node.value, "id", None) or getattr(node.value, "attr", None)].add(node.attr)
    return found


def patterns_of(name):
    """Each with its line, and the method that takes it longest."""
    tree = modules()[name]
    targets = {node.value: ast.unparse(node.targets[0]) for node in ast.walk(tree) if isinstance(node, ast.Assign)}
    for owner, function, call in calls(tree):
        if owner != "re" or function not in ("compile", *USES):
            continue
        flags = [*call.args[FLAGS_AT.get(function, 2) :], *(k.value for k in call.keywords if k.arg == "flags")]
        code = f"re.compile({', '.join(map(ast.unparse, [call.args[0], *flags]))})"
        try:
            pattern = eval(code, vars(importlib.import_module(f"sft_core.{name}")))
        except NameError:
            assert any(name == module and part in code for module, part in BUILT_AT_RUN_TIME), f"{name}: {code}"
            continue
        uses = uses_by_name().get(targets.get(call) or "-", SEARCHES) if function == "compile" else [function]
        for use in {"finditer" if use in SEARCHES else use for use in uses}:
            yield call.lineno, pattern, use


def sample(items):
    """A text that parsed items match, but for their assertions."""
    return "".join(sample_of_item(*item) for item in items)


def sample_of_item(op, value):
    if op is ops.LITERAL:
        return chr(value)
    if op in (ops.IN, ops.NOT_LITERAL, ops.ANY):
        matches = re._compiler.compile(_parser.SubPattern(_parser.State(), [(op, value)])).match
        listed = (
            [chr(v if o is ops.LITERAL else v[0]) for o, v in value if o in (ops.LITERAL, ops.RANGE)]
            if op is ops.IN
            else []
        )
        return next(filter(matches, [*listed, *CHARACTERS]), "")
    if op in (ops.ASSERT, ops.ASSERT_NOT) or not (inner := parts_of(op, value)):
        return ""
    return sample(inner[0]) * (value[0] if is_repeat(op) else 1)


def is_repeat(op):
    return op in (ops.MAX_REPEAT, ops.MIN_REPEAT, ops.POSSESSIVE_REPEAT)


def parts_of(op, value):
    if op is ops.BRANCH:
        return value[1]
    if op is ops.ATOMIC_GROUP:
        return [value]
    return [value[-1]] if is_repeat(op) or op in (ops.SUBPATTERN, ops.ASSERT, ops.ASSERT_NOT) else []


def pumps(items, before=""):
    """Pairs of an opening and a part to repeat after it, for each repeat that can be long."""
    for op, value in items:
        if is_repeat(op) and value[1] > 100:
            steps = {sample(value[2]), *(sample(branch) for item in value[2] for branch in parts_of(*item))}
            steps |= {before + sample([(op, value)]), sample(value[2]) + before[-1:], "\n", " ", "\\" + before[-1:]}
            for step in filter(None, steps):
                yield from ((before, step), ("", before + step), ("", f"{before}{step}-"))
        for part in parts_of(op, value):
            yield from pumps(part, before)
        before += sample_of_item(op, value)


@contextlib.contextmanager
def cpu_limit(seconds):
    def stop(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def seconds_for(pattern, use, size, pump):
    text = pump[0] + pump[1] * (size // len(pump[1])) + "\0"
    text = text if isinstance(pattern.pattern, str) else text.encode()
    start = time.thread_time()
    found = getattr(pattern, use)(text)
    if use == "finditer":
        deque(found, maxlen=0)
    return time.thread_time() - start


def slow_input(pattern, use, size=LONG, seconds=CPU_SECONDS):
    """The opening and the repeated part of a text that takes too long, if there is one."""
    tried = []

    def seconds_at(size, pump):
        tried.append(pump)
        return seconds_for(pattern, use, size, pump)

    candidates = sorted(set(pumps(_parser.parse(pattern.pattern, pattern.flags))))
    try:
        with cpu_limit(seconds):
            slowest = sorted(candidates, key=partial(seconds_at, SHORT))[-2:]
        for pump in slowest:
            with cpu_limit(seconds):
                seconds_at(size, pump)
    except TimeoutError:
        return tried[-1]
    return None


@pytest.mark.slow
def test_no_pattern_that_sees_long_text_is_slower_than_linear():
    names = [name for name in modules() if not any(f"{name}.".startswith(f"{short}.") for short in ONLY_SHORT_TEXT)]
    found = [(name, *pattern) for name in names for pattern in patterns_of(name)]
    assert len(found) > 50
    assert [(name, line, pump) for name, line, pattern, use in found if (pump := slow_input(pattern, use))] == []


def test_patterns_come_only_from_the_calls_that_are_looked_for():
    nodes = [node for tree in modules().values() for node in ast.walk(tree)]
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module in ("re", "regex")]
    aliases = [node for node in nodes if isinstance(node, ast.alias)]
    assert not [alias for alias in aliases if alias.name == "regex" or (alias.name == "re" and alias.asname)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"BEGIN(?:\s|[\w-]+: [^\n]*)*[a-z]{20}",
        r"(^|\n)\W*bot:",
        r"\s+\Z",
        r"<call>(.*?)</call>",
        r"'(?:[^'\\]|\\.)*+'",
        r"(?<![a-z])eyJ[\w-]{10,}\.",
    ],
)
def test_the_search_finds_patterns_that_are_known_to_be_slow(pattern):
    assert slow_input(re.compile(pattern), "finditer", size=LONG // 5, seconds=0.1)
