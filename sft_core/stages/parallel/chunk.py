"""The chunk stage: cuts parallel documents into runs of aligned lines that fit.

Each line is tokenized once. Prefix sums of those counts guess where a chunk ends, and the real encoded length of the
guess and of its neighbours settles it. Every step looks at one chunk's worth of text, so the time is linear.
"""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Self

import numpy as np

from sft_core.config.prompt import Prompt
from sft_core.config.recipe import ChunkLines
from sft_core.data.hashing import uniform
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.data.rows import Int64, offsets_of
from sft_core.errors import RecordError, SftError
from sft_core.stages.encode import EncoderStage

DEFAULT_PROMPT = "Translate this from {src_lang} to {trg_lang}:\n### {SRC_LANG}: {src} \n### {TRG_LANG}: "


@dataclasses.dataclass(frozen=True)
class Chunk(EncoderStage):
    name = "chunk"

    chunk_margin: int
    prompt: str | None
    system: str | None
    src_lang: str | None
    trg_lang: str | None
    both_directions: bool | None = None
    chunk_lines: ChunkLines | None = None
    seed: int = 0

    def prepared(self, batches: Iterable[list[Record]]) -> Self:
        """Only mixed sizes depend on the seed, so for any other source a new seed encodes nothing again."""
        return self if self.chunk_lines == "mixed" else dataclasses.replace(self, seed=0)

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        """Replace each parallel document with a chat for each of its chunks."""
        for records in batches:
            result = []
            for record in records:
                if record.kind == "parallel":
                    result += self._cut(record, ledger)
                else:
                    result.append(record)
            yield result

    @property
    def _limit(self) -> int:
        return self.max_length - self.chunk_margin

    def _languages(self, record: Record) -> dict[str, str]:
        src, trg = record.parallel.languages or (self.src_lang or "Japanese", self.trg_lang or "English")
        return {"src_lang": src, "trg_lang": trg, "SRC_LANG": src.upper(), "TRG_LANG": trg.upper()}

    @cached_property
    def _prompt(self) -> Prompt:
        prompt = Prompt(self.prompt or DEFAULT_PROMPT)
        if "src" not in prompt.names or not prompt.names <= {"src", "src_lang", "trg_lang", "SRC_LANG", "TRG_LANG"}:
            raise SftError(
                f"The prompt {self.prompt!r} does not suit parallel text. It must hold {{src}}, "
                "and may hold {src_lang}, {trg_lang}, {SRC_LANG} and {TRG_LANG}."
            )
        if self.both_directions and prompt.names == {"src"}:
            raise SftError("With both_directions, the prompt must say which way. Put {src_lang} or {trg_lang} in it.")
        return prompt

    def _cut(self, record: Record, ledger: Ledger) -> list[Record]:
        """A document's chunks. What is in none of them goes to the ledger."""
        try:
            directions = [record, self._reverse(record)] if self.both_directions else [record]
            chunks = [
                dataclasses.replace(
                    document, messages=self._chat(document, *pair), parallel=document.parallel._replace(chunk=pair)
                )
                for document in directions
                for pair in self._chunks(document, "document" if document is record else "reversed document", ledger)
            ]
            if not chunks:
                detail = f"no pair of lines has text on both sides and fits {self._limit} tokens with the prompt."
                raise RecordError("too_long", f"{detail} Raise --max-length.")
        except RecordError as error:
            ledger.reject(record, error)
            return []
        return chunks

    def _reverse(self, record: Record) -> Record:
        """It is the same record, so it has the same origin and side."""
        languages = self._languages(record)
        src, trg = languages["src_lang"], languages["trg_lang"]
        record.parallel, reverse = (record.parallel._replace(languages=way) for way in ((src, trg), (trg, src)))
        return dataclasses.replace(record, messages=record.messages[::-1], parallel=reverse)

    def _chunks(self, record: Record, name: str, ledger: Ledger) -> Iterator[tuple[str, str]]:
        src, trg = (message.content.split("\n") for message in record.messages)
        counts = self.encoder.engine.ids(src + trg, as_text=True).lengths + 1
        sums = offsets_of(counts[: len(src)] + counts[len(src) :])  # [lines + 1]
        start = next(index for index, pair in enumerate(zip(src, trg, strict=True)) if "".join(pair).strip())
        while start < len(src):

            def length(end: int, start: int = start) -> int:
                return self.encoder.length(self._chat(record, "\n".join(src[start:end]), "\n".join(trg[start:end])))

            end = _last_fit(length, sums[: self._furthest_end(record, name, sums, start) + 1], start, self._limit)
            if end == start:
                detail = f"line {start + 1} of the {name} needs {length(start + 1)} tokens, over {self._limit}."
                lines = len(src) * (2 if self.both_directions else 1)
                ledger.drop_part(record, "line_too_long", detail, share=1 / lines)
                start += 1
                continue
            chunk = "\n".join(src[start:end]), "\n".join(trg[start:end])
            if chunk[0].strip() and chunk[1].strip():
                yield chunk
            else:
                for index in range(start, end):
                    detail = f"line {index + 1} of the {name} would be in a chunk that is empty on one side."
                    ledger.drop_part(record, "line_empty", detail)
            start = end

    def _furthest_end(self, record: Record, name: str, sums: Int64, start: int) -> int:
        """Whatever would fit, a chunk ends at a long gap, or when it has its lines."""
        breaks = record.parallel.breaks
        later = bisect.bisect_right(breaks, start)
        end = min(breaks[later], len(sums) - 1) if later < len(breaks) else len(sums) - 1
        if self.chunk_lines != "mixed":
            return min(end, start + self.chunk_lines) if self.chunk_lines else end
        # Each doubling of the size is as likely, up to about twice what fits, which gives a full row.
        most = 2 * max(1, self._limit * (len(sums) - 1) / sums[-1])
        return min(end, start + int(most ** uniform([start], name, record.digest.hex(), self.seed)[0]))

    def _chat(self, record: Record, src: str, trg: str) -> list[Message]:
        system = [] if self.system is None else [Message("system", self.system)]
        prompt = self._prompt.fill(self._languages(record) | {"src": src})
        return [*system, Message("user", prompt), Message("assistant", trg, True)]


def _last_fit(length: Callable[[int], int], sums: Int64, start: int, limit: int) -> int:
    """An end for which lines start:end fit and one more would not. `start` if not even one fits."""
    fits, too_long = start, len(sums)
    goal, step = sums[start] + limit, 0
    while too_long - fits > 1:
        guess = int(np.searchsorted(sums, goal, "right")) - 1
        if step > 4:  # The line counts mislead here, as when blank lines merge into one token.
            guess = min((fits + too_long) // 2, 2 * fits - start + 1)
        guess = max(fits + 1, min(guess, too_long - 1))
        real = length(guess)
        fits, too_long = (guess, too_long) if real <= limit else (fits, guess)
        goal, step = sums[guess] + limit - real, step + 1
    return fits
