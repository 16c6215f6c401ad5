"""The commands that show a published dataset."""

import sys
from typing import Annotated

import orjson
from typer import Option

from sft_core.cli.options import Json, Overwrite, Url, Version
from sft_core.config.recipe import Side
from sft_core.data.rows import as_lists
from sft_core.errors import SftError
from sft_core.escapes import escaped_json
from sft_core.loader.dataset import open_dataset
from sft_core.store.ledgers import UNPUBLISHED, StoredLedger, Unpublished
from sft_core.store.manifest import list_tags, list_versions, read_if_whole, read_manifest, read_stored
from sft_core.store.storage import Store


def inspect(
    url: Url,
    version: Version = None,
    origin: Annotated[str | None, Option(metavar="FILE:LINE", help="Show the rows of one input record.")] = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Write a self-contained report.")] = None,
    force: Overwrite = False,
    json: Json = False,
) -> None:
    """Summarise a version, show a record, or write a report."""
    from sft_core.report import rows, terminal

    store, out = Store(url), terminal.make_console()
    manifest = read_manifest(store, version)
    if report:
        from sft_core.report.page import write_report

        write_report(store, manifest, report, force)
        terminal.say(terminal.make_console(stderr=True), f"Wrote {report}.")
    if origin:
        found = list(rows.rows_from(store, manifest, origin))
        losses = [loss for loss in rows.read_rejects(store, manifest) if rows.names(origin, loss["origin"])]
        if not found and not losses:
            raise SftError(f'No record has the origin "{origin}". Write one such as {manifest.inputs[0].path}:1.')
        if json:
            print(
                orjson.dumps(
                    {
                        "rows": [{"origin": r.origin, "split": r.split, **as_lists(r.tokens)} for r in found],
                        "rejects": losses,
                    }
                ).decode()
            )
            return
        viewer = rows.viewer_of(store, manifest)
        out.print(terminal.legend(out))
        for row in found:
            terminal.show_row(out, f"{row.origin} ({row.split})", viewer, row.tokens)
        for loss in losses:
            terminal.say(out, f"{loss['origin']}: {loss['reason']}: {loss['detail']}", "\nLeft out: ", "bold")
    elif json:
        summary = manifest.model_dump(exclude={"shards": {"__all__": {"blocks", "footer"}}})
        summary |= {"versions": list(list_versions(store)), "tags": list_tags(store)}
        print(orjson.dumps(summary, option=orjson.OPT_INDENT_2).decode())
    elif not report:
        terminal.show_manifest(out, store, manifest, list_versions(store), list_tags(store))


def files(url: Url, split: Annotated[Side, Option(help="Which side.")] = "train", version: Version = None) -> None:
    """Print the URLs of a split's shards, one a line."""
    for file in open_dataset(url, version).files(split):
        print(file)


def rejects(
    url: Url,
    version: Version = None,
    unpublished: Annotated[bool, Option("--unpublished", help="Those of the last failed or dry run.")] = False,
    reason: Annotated[str | None, Option(help="Only this one, such as duplicate.")] = None,
    source: Annotated[str | None, Option(help="Only this one, by its name.")] = None,
) -> None:
    """Print each rejected record with its reason, as JSON Lines."""
    store = Store(url)
    for line in _ledger(store, version, unpublished).lines(store, source):
        if reason is None or orjson.loads(line)["reason"] == reason:
            sys.stdout.write(escaped_json(line.decode()))


def _ledger(store: Store, version: str | None, unpublished: bool) -> StoredLedger:
    if unpublished and version:
        raise SftError("--unpublished has no version. Leave out one of them.")
    last = (read_stored if unpublished else read_if_whole)(store, UNPUBLISHED, Unpublished)
    if unpublished:
        if last is None:
            raise SftError(f"No build at {store.root} has failed or been a dry run since the last that published.")
        return last
    if last and not version:
        what = "was a dry run" if last.is_dry_run else "failed"
        print(f"note: the last build {what}, and --unpublished lists its losses.", file=sys.stderr)
    return StoredLedger.of(read_manifest(store, version))
