"""What the outputs that write records as text share: all stages run with a temporary cache, which carries that text."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sft_core.config.recipe import Recipe
from sft_core.data.targets import count_shared
from sft_core.errors import SftError
from sft_core.pipeline import workers
from sft_core.pipeline.inputs import Start, list_inputs
from sft_core.pipeline.plan import Plan
from sft_core.pipeline.prepare import selecting
from sft_core.pipeline.rejects import Tally, write_ledger
from sft_core.pipeline.selection import Selection
from sft_core.pipeline.slices import chosen_rows
from sft_core.pipeline.stage_list import STAGES
from sft_core.stages.base import RecordStage
from sft_core.stages.encode import Encode
from sft_core.stages.shard import read_slice
from sft_core.store import outputs, remote
from sft_core.store.row_hashes import NONE
from sft_core.store.storage import Store


class KeptRecord(NamedTuple):
    json: bytes
    origin: str
    group: int
    shared_answers: int = 0
    """How many of its first answers are context, since training has them."""


@dataclass(frozen=True)
class Kept:
    plan: Plan
    selection: Selection
    ledger: Tally
    files: dict[str, Path]
    """Where to write each output, by its name. The last is the ledger, which is written already."""

    def records(self, val: bool) -> Iterator[KeptRecord]:
        """Those on one side, in the order of the shards. A record's JSON comes with the first of its rows."""
        record, has_more = None, False
        for json, origin, group, shared, is_spent in self._rows(val):
            if json:
                if record and has_more:
                    yield record
                record, has_more = KeptRecord(json, origin, group), False
            if record and shared:
                record = record._replace(shared_answers=record.shared_answers + shared)
            has_more = has_more or not is_spent
        if record and has_more:
            yield record

    def _rows(self, val: bool) -> Iterator[tuple[bytes | None, str, int, int, bool]]:
        build = self.selection.build
        for sides in chosen_rows(self.selection, trained=NONE):
            for piece in sides["val" if val else "train"]:
                for table in read_slice(self.plan.setup.store, piece):
                    shared = count_shared(table["targets"].combine_chunks(), build.trained_targets if val else NONE)
                    columns = [table[name].to_pylist() for name in ("json", "origin", "group")]
                    yield from zip(*columns, *(values.tolist() for values in shared), strict=True)


@contextlib.contextmanager
def kept_as_text(
    recipe: Recipe, writer: type[RecordStage], out: Store, names: list[str], force: bool
) -> Iterator[Kept]:
    """`writer` sets `Record.as_json` just before encoding. The files get their `names` in `out` as the block ends."""
    stages = list(STAGES)
    stages.insert(stages.index(Encode), writer)
    receipt = outputs.receipt_name(names[0])
    with tempfile.TemporaryDirectory() as scratch, workers.pool(recipe.workers):
        inputs = list_inputs(recipe, Store(scratch), Start.now(Store(scratch)), stages)
        read = {
            remote.resolved(file.url): file.name
            for cut in inputs.files
            for file in (cut.file, cut.file.partner)
            if file
        }
        if overwritten := [read[url] for url in map(remote.resolved, map(out.url, names)) if url in read]:
            raise SftError(f"{overwritten[0]} is one of the inputs. Give --out another name.")
        if not force:
            outputs.claim(out, names, receipt=receipt)
        files = {name: Path(scratch, f"output-{number}") for number, name in enumerate(names)}
        with selecting(inputs) as (plan, selection):
            ledger = write_ledger(selection, files[names[-1]])
            yield Kept(plan, selection, ledger, files)
        if not len(ledger):
            del files[names[-1]]
            out.remove([names[-1]])
        outputs.write_with_receipt(out, files, receipt)
