"""Results in the terminal. Users' text goes through `plain`, so neither markup nor escapes in it are obeyed."""

import datetime
from collections.abc import Iterator

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sft_core.data.rows import Row
from sft_core.report.sides import sides_of
from sft_core.report.spans import StyledText, Viewer, printable
from sft_core.store.manifest import Counts, Manifest, SourceCounts, SplitCounts
from sft_core.store.rows import has_weights
from sft_core.store.storage import Store

_UNUSED_SHOWN = 12
_STYLES = {(False, False): "dim", (False, True): "dim reverse", (True, False): "green", (True, True): "green reverse"}


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A pipe has no width, and a table cut to 80 columns would lose digits.
    return console


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def say(console: Console, text: object, label: str = "", style: str = "") -> None:
    console.print(Text.assemble((label, style), plain(text)), soft_wrap=True)


def show_warnings(console: Console, warnings: list[str]) -> None:
    for warning in warnings:
        say(console, warning, "warning: ", "yellow")


def legend(console: Console) -> Text:
    if console.color_system and not console.no_color:
        parts: list[str | tuple[str, str]] = [
            ("trained", "green"),
            "  ",
            ("not trained", "dim"),
            "  ",
            ("control token", "dim reverse"),
        ]
        return Text.assemble(*parts, "  ↵ newline  · space")
    return Text("⟦trained⟧  ‹control token›  ↵ newline  · space")


def show_row(console: Console, title: str, viewer: Viewer, row: Row) -> None:
    for side in sides_of(row):
        say(console, f"{title} · {side.caption}", "\n── ", "bold")
        if side.shared:
            console.print(f"… the same first {side.shared:,} tokens …", style="italic")
        spans = viewer.spans(side, side.shared, len(side))
        text = _in_colour(spans) if console.color_system and not console.no_color else _in_brackets(spans)
        text.rstrip()
        console.print(text, soft_wrap=True)


def _in_colour(spans: list[StyledText]) -> Text:
    text = Text()
    for span in spans:
        text.append(span.text, _STYLES[span.trained, span.control])
        text.append(span.mark, "bold yellow")
    return text


def _in_brackets(spans: list[StyledText]) -> Text:
    text, inside = Text(), False
    for span in spans:
        text.append("⟦" if span.trained and not inside else "⟧" if inside and not span.trained else "")
        text.append(f"‹{span.text}›" if span.control else span.text)
        text.append(f"⟧{span.mark}" if span.mark else "")
        inside = span.trained and not span.mark
    return text.append("⟧" if inside else "")


def show_counts(console: Console, counts: Counts) -> None:
    console.print(_table_of(counts))
    for label, reasons in (("Rejected", counts.records.rejected), ("Parts dropped", counts.records.dropped_parts)):
        if reasons:
            say(console, ", ".join(f"{count:,} {reason}" for reason, count in reasons.items()), f"{label}: ", "bold")
    if counts.images:
        say(console, f"{counts.images.count:,}, with {filesize.decimal(counts.images.size)}", "Images: ", "bold")
    for line in [*describe_preferences(counts.splits), *describe_overlaps(counts)]:
        say(console, line)
    for name, source in counts.sources.items():
        _show_source(console, name, source)
        for line in describe_preferences(source.splits) if len(counts.sources) > 1 else ():
            say(console, f"  {line}")


def _table_of(counts: Counts) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("source", overflow="fold")
    for name in ("read", "kept", "train", "val", "tokens", "trained"):
        table.add_column(f"{name} rows" if name in counts.splits else name, justify="right", no_wrap=True)
    lines = [(name, source.records, source.splits) for name, source in counts.sources.items()]
    if len(lines) > 1:
        lines.append(("total", counts.records, counts.splits))
    for name, records, splits in lines:
        tokens, trained = sum(s.tokens for s in splits.values()), sum(s.trained_tokens for s in splits.values())
        numbers = (records.read, records.kept, splits["train"].rows, splits["val"].rows, tokens)
        cells = [*(f"{number:,}" for number in numbers), f"{trained / max(tokens, 1):.0%}"]
        table.add_row(plain(name), *cells, style="bold" if records is counts.records else "")
    return table


def _show_source(console: Console, name: str, source: SourceCounts) -> None:
    schemas = ", ".join(f"{count:,} as {schema}" for schema, count in source.schemas.items())
    say(console, f"{name}: {schemas}", "Read ", "bold")
    show_unused(console, source.unused_fields)
    for text, count in source.stripped.items():
        say(console, f"{text if text == text.strip() else repr(text)}, {count:,} time(s)", "  stripped: ", "dim")
    if mix := source.mix:
        say(console, f"asked {mix.asked:.1%}, got {mix.actual:.1%}, repeats {mix.repeats:.2f}", "  mix: ", "dim")
    for check, found in source.checks.items():
        first = found.examples[0]
        say(console, f"{found.records:,} record(s), such as {first.origin}: {first.excerpt}", f"  {check}: ", "yellow")


def show_repair(console: Console, title: str, rows: list[tuple[str, str, str]]) -> None:
    say(console, title, "\n── ", "bold")
    table = Table("", "src", "trg", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for mark, *sides in rows:
        cells = (Text("\n").join(map(plain, side.split("\n"))) for side in sides)
        table.add_row(mark, *cells, style={"dropped": "red", "joined": "yellow"}.get(mark))
    console.print(table)


def describe_preferences(splits: dict[str, SplitCounts]) -> Iterator[str]:
    """What a model could learn in place of the preference: the length of an answer, or the commoner label."""
    total = SplitCounts.total(list(splits.values()))
    if (longer := total.longer_chosen) is not None:
        yield f"The chosen answer is the longer in {longer:,} of {total.rows:,} pairs ({longer / total.rows:.0%})."
    if (good := total.desirable) is not None:
        yield f"Labels: {good:,} desirable ({good / total.rows:.0%}) and {total.rows - good:,} undesirable."


def describe_weights(manifest: Manifest) -> str:
    """For a dataset that has some."""
    recipe, of_sources = manifest.recipe, []
    for name, source in zip(manifest.sources, recipe["sources"], strict=True):
        weight = recipe.get("loss_weight") if source.get("loss_weight") is None else source["loss_weight"]
        if weight not in (None, 1):
            of_sources.append(f'{name} by its column "{weight}"' if isinstance(weight, str) else f"{name} ×{weight:g}")
    return f"The loss is weighted: {', '.join(of_sources) or 'by the weights of messages'}."


def describe_overlaps(counts: Counts) -> Iterator[str]:
    if counts.moved_to_training:
        yield f"{counts.moved_to_training:,} validation candidate(s) went to training, because of a twin there."
    if counts.shared_answers:
        yield f"{counts.shared_answers:,} answer(s) are trained after the same history, and so not scored."
    for name, benchmark in counts.benchmarks.items():
        where = "".join(f", {count:,} in {source}" for source, count in benchmark.sources.items())
        yield f"Benchmark {name}: found {benchmark.found:,} of its {benchmark.items:,} items{where}."


def show_unused(console: Console, examples: dict[str, str]) -> None:
    for path, example in list(examples.items())[:_UNUSED_SHOWN]:
        say(console, f"{path} = {example}" if example else path, "  unused: ", "dim")
    if len(examples) > _UNUSED_SHOWN:
        say(console, f"{len(examples) - _UNUSED_SHOWN} more, which --json and the report list", "  unused: ", "dim")


def show_manifest(
    console: Console, store: Store, manifest: Manifest, versions: dict[str, float], tags: dict[str, str]
) -> None:
    recipe = manifest.recipe
    say(console, f"{manifest.version} at {store.root}", "Version ", "bold")
    if manifest.kind != "sft":
        say(console, f"Kind: {manifest.kind}")
    if has_weights(store, manifest):
        say(console, describe_weights(manifest))
    template = recipe["template"] if isinstance(recipe["template"], str) else "of the recipe"
    say(console, f"Tokenizer {recipe['tokenizer']}, template {template}, up to {manifest.max_length:,} tokens a row")
    size = sum(shard.size for shard in manifest.shards)
    say(console, f"Shards: {len(manifest.shards):,}, with {filesize.decimal(size)}")
    say(console, f"Trained tokens that begin in a prompt and end in its answer: {manifest.seams:,}\n")
    show_counts(console, manifest)
    show_warnings(console, manifest.warnings)
    say(console, "", "\nVersions", "bold")
    for index, (version, published) in enumerate(versions.items()):
        moment = datetime.datetime.fromtimestamp(published, datetime.UTC)
        names = (["latest"] if index == 0 else []) + [tag for tag, tagged in tags.items() if tagged == version]
        say(console, "  ".join(["", version, f"{moment:%Y-%m-%d %H:%M} UTC", *names]))
