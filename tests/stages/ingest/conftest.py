import dataclasses

import pytest

from sft_core import Source
from sft_core.data.ledger import Ledger
from sft_core.stages.clean import Clean
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import Piece, find_files


class Read:
    def __init__(self, source):
        self.ledger, self.records = Ledger(), []
        ingest = Ingest(**{field.name: getattr(source, field.name, ()) for field in dataclasses.fields(Ingest)})
        for file in find_files(source)[0]:
            for batch in Clean([], train_on=source.train_on or "all-turns").run(
                ingest.run([Piece(file, 0, file.size)], self.ledger), self.ledger
            ):
                self.records += batch
        self.texts = [[message.content for message in record.messages] for record in self.records]
        self.lines = [record.line for record in self.records]
        self.warnings = self.ledger.all_warnings()
        self.unused = {path: unused.example for path, unused in self.ledger.unused_fields.items()}
        self.losses = sorted((loss.line, loss.reason) for loss in self.ledger.losses)


@pytest.fixture
def read(tmp_path):
    """Ingest and clean a file with the given content."""

    def run(content, name="data", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Read(Source(path=tmp_path / name, **settings))

    return run
