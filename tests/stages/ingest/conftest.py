import dataclasses

import pytest

from sft_core import Source
from sft_core.data.ledger import Ledger
from sft_core.stages.clean import Clean
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import Piece, find_files


class Read:
    """With `review`, the source's evidence is judged as in a build."""

    def __init__(self, source, review=False, kind="sft"):
        settings = {name: value for name, value in source if name in {f.name for f in dataclasses.fields(Ingest)}}
        stages = [
            Ingest(keep=(), kind=kind, **settings),
            Clean([], train_on=source.train_on or "all-turns", pretemplated=source.pretemplated),
        ]
        self._read(source, *stages)
        while review and (revised := [stage.revised(self.ledger) for stage in stages]) != stages:
            stages = revised
            self._read(source, *stages)
        self.texts = [[message.content for message in record.messages] for record in self.records]
        self.trained = [[message.content for message in record.messages if message.train] for record in self.records]
        self.lines = [record.line for record in self.records]
        self.warnings = self.ledger.all_warnings()
        self.unused = {path: unused.example for path, unused in self.ledger.unused_fields.items()}
        self.losses = sorted((loss.line, loss.reason) for loss in self.ledger.losses)

    def _read(self, source, ingest, clean):
        self.ledger, self.records = Ledger(), []
        for file in find_files(source)[0]:
            for batch in clean.run(ingest.run([Piece(file, 0, file.size)], self.ledger), self.ledger):
                self.records += batch


@pytest.fixture
def read(tmp_path):
    """Ingest and clean a file with the given content."""

    def run(content, name="data", review=False, kind="sft", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Read(Source(path=tmp_path / name, **settings), review, kind)

    return run
