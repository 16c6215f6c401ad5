"""`find_suspects`: the records that are most likely to be wrong, by the judgement of adapters that never saw them."""

import os
from typing import Any

from sft_core.config.scoring import SuspectSearch
from sft_core.config.settings import validate
from sft_core.data.results import Suspect
from sft_core.report.suspects import claim_suspects_report, write_suspects_report
from sft_core.store.lease import reading
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from sft_core.train.launch import check_installed

_Path = str | os.PathLike[str]


def find_suspects(
    dataset: _Path,
    model: _Path,
    *,
    version: str | None = None,
    report: _Path | None = None,
    force: bool = False,
    **settings: Any,
) -> list[Suspect]:
    """List records from the worst down, as `sft suspects` does. Each of its options is a keyword.

    `report` is an HTML file, which `force` overwrites even if it is not ours.
    """
    checked = validate(SuspectSearch, settings | {"model": model}, "Bad settings")
    check_installed()
    store = Store(dataset)
    manifest = read_manifest(store, version)
    if report and not force:
        claim_suspects_report(os.fspath(report))
    from sft_core.scoring.ranking import search

    with reading(store, manifest.version):
        suspects = search(store, manifest, checked)
    if report:
        write_suspects_report(suspects, manifest, checked.model, os.fspath(report))
    return suspects
