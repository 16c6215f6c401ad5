"""Shows what `sft preview` found."""

import orjson
from rich.console import Console

from sft_core.data.rows import as_lists
from sft_core.errors import SftError
from sft_core.pipeline.preview import Preview, SourcePreview
from sft_core.report import terminal
from sft_core.report.spans import Viewer

_LOSSES_SHOWN = 5


def show_preview(preview: Preview, as_json: bool) -> None:
    """A source that gives no row is an error, after the others are shown."""
    out, err = terminal.make_console(), terminal.make_console(stderr=True)
    viewer = Viewer(preview.decoder, preview.template_ids)
    if as_json:
        _print_json(preview)
    else:
        out.print(terminal.legend(out))
    problems = []
    for source in preview.sources:
        if not as_json:
            _show_rows(out, source, viewer)
        terminal.show_warnings(err, source.warnings)
        losses = [f"{origin}: {loss.reason}: {loss.detail}" for origin, loss in source.losses[:_LOSSES_SHOWN]]
        if source.rows:
            terminal.show_warnings(err, losses)
        else:
            problems.append(f"{source.path} gives no rows. {losses[0] if losses else 'It is empty: check the path.'}")
    if problems:
        raise SftError("\n".join(problems))


def show_extent(preview: Preview) -> None:
    err, read = terminal.make_console(stderr=True), sum(source.ledger.read for source in preview.sources)
    err.print()
    checked = "record was" if read == 1 else f"{read:,} records were"
    terminal.say(err, f"Only the first {checked} checked. --rows shows more, and `sft prepare` checks all.")


def _print_json(preview: Preview) -> None:
    rows = [
        {"source": source.name, "origin": origin, **as_lists(row)}
        for source in preview.sources
        for origin, row in source.rows
    ]
    print(orjson.dumps({"rows": rows}).decode())


def _show_rows(console: Console, source: SourcePreview, viewer: Viewer) -> None:
    schemas = ", ".join(source.ledger.schemas) or "unknown"
    terminal.say(console, f"{source.name}, schema {schemas}", "\nSource ", "bold")
    terminal.show_unused(console, {path: unused.example for path, unused in source.ledger.unused_fields.items()})
    if repair := source.ledger.repair:
        terminal.show_repair(console, f"Realigned, from line {repair.line}", repair.rows)
    for origin, row in source.rows:
        terminal.show_row(console, origin, viewer, row)


def show_template_check(preview: Preview, as_json: bool) -> None:
    out, viewer = terminal.make_console(), Viewer(preview.decoder, preview.template_ids)
    warnings = [warning for source in preview.sources for warning in source.warnings]
    if as_json:
        found = {
            source.name: {
                "trained": [text for _, row in source.rows for text in viewer.targets(row)],
                "losses": [{"reason": loss.reason, "detail": loss.detail} for _, loss in source.losses],
            }
            for source in preview.sources
        }
        print(orjson.dumps(found, option=orjson.OPT_INDENT_2).decode())
    else:
        out.print(terminal.legend(out))
    for source in () if as_json else preview.sources:
        for number, (_, row) in enumerate(source.rows, 1):
            title = source.name if len(source.rows) == 1 else f"{source.name}, row {number} of {len(source.rows)}"
            terminal.show_row(out, title, viewer, row)
        if not source.rows:
            terminal.say(out, source.name, "\n── ", "bold")
        for _, loss in source.losses:
            terminal.say(out, f"{loss.reason}: {loss.detail}", "refused: " if loss.whole else "dropped: ", "yellow")
    terminal.show_warnings(terminal.make_console(stderr=True), list(dict.fromkeys(warnings)))
