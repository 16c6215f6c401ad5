import pytest

from sft_core import Source
from sft_core.clean import Cleaner
from sft_core.ingest.inputs import find_files
from sft_core.ingest.readers import Reader
from sft_core.records import Ledger


class Read:
    def __init__(self, source):
        self.ledger, self.records = Ledger(), []
        for file in find_files(source)[0]:
            for batch in Reader(file, source).batches(self.ledger):
                self.records += Cleaner([], None)(batch, self.ledger)
        self.texts = [[message.content for message in record.messages] for record in self.records]
        self.lines = [record.line for record in self.records]
        self.losses = sorted((loss.line, loss.reason) for loss in self.ledger.losses)


@pytest.fixture
def read(tmp_path):
    """Ingest and clean a file with the given content."""

    def run(content, name="data", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Read(Source(path=tmp_path / name, **settings))

    return run
