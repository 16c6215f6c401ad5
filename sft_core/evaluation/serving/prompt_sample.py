"""A fixed sample of a dataset's prompts: as many from each split and source, and from any turn."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from sft_core.data.hashing import permutation
from sft_core.data.schema import example_columns, examples_of
from sft_core.evaluation.questions import Question, questions_of
from sft_core.store.manifest import Manifest, Shard
from sft_core.store.shards import read_block, read_footer
from sft_core.store.storage import Store

T = TypeVar("T")
_PROMPTS_A_BLOCK = 16
"""A block is read for so many, so that a few blocks from all over a large dataset give the sample."""


def sample_prompts(store: Store, manifest: Manifest, most: int) -> list[Question]:
    """Each is another prompt. Its `row` has the `split`, the `source` and the `origin`."""
    parts: dict[tuple[str, str], list[tuple[Shard, int]]] = defaultdict(list)
    for shard in manifest.shards:
        parts[shard.source, shard.split] += [(shard, index) for index in range(len(shard.blocks))]
    blocks = 1 + most // (_PROMPTS_A_BLOCK * len(parts))
    found: dict[tuple[int, ...], Question] = {}
    for question in _in_turn(_of_blocks(store, _shuffled(part), blocks) for part in parts.values()):
        found.setdefault(tuple(question.prompt), question)
        if len(found) == most:
            break
    return list(found.values())


def _of_blocks(store: Store, blocks: list[tuple[Shard, int]], at_once: int) -> Iterator[Question]:
    """More blocks are read when those before have run out, unless they had no prompt: plain text has none."""
    for start in range(0, len(blocks), at_once):
        questions = _in_turn(_of_block(store, *block) for block in blocks[start : start + at_once])
        if not (first := list(islice(questions, 1))):
            return
        yield from chain(first, questions)


def _of_block(store: Store, shard: Shard, index: int) -> Iterator[Question]:
    """One turn of each row, before a second of any."""
    footer = read_footer(store, shard)
    table = read_block(store, shard, footer, index, [*example_columns(footer.schema.to_arrow_schema()), "origin"])
    examples = examples_of(table)

    def of_row(place: int) -> Iterator[Question]:
        row = {"split": shard.split, "source": shard.source, "origin": table["origin"][place].as_py()}
        yield from _shuffled(list(questions_of(examples.take([place]), row)), place)

    yield from _in_turn(map(of_row, _shuffled(list(range(len(table))))))


def _in_turn(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on. No stream is started before its turn."""
    while streams:
        unfinished = []
        for stream in streams:
            for value in islice(stream, 1):
                unfinished.append(stream)
                yield value
        streams = unfinished


def _shuffled(values: list[T], seed: int = 0) -> list[T]:
    return [values[place] for place in permutation(len(values), "serving", seed).tolist()]
