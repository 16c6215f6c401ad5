"""The commands that compare, mark, check and remove versions."""

from typing import Annotated

from typer import Argument, Option

from sft_core.cli.options import Json, Url, Version
from sft_core.errors import SftError
from sft_core.store import versions
from sft_core.store.ledgers import read_to_compare
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store

Named = Annotated[str, Argument(help="A version, 4 or more of its first digits, a tag, or latest.")]


def diff(url: Url, old: Named, new: Named, json: Json = False) -> None:
    """Show the rows and settings that differ between two versions."""
    from sft_core.report import terminal
    from sft_core.report.changes import describe_diff
    from sft_core.store.diff import diff as compare

    store = Store(url)
    found = compare(store, read_to_compare(store, old), read_to_compare(store, new))
    if json:
        print(found.model_dump_json(indent=2))
        return
    console = terminal.make_console()
    for line in describe_diff(found):
        terminal.say(console, line)


def tag(
    url: Url,
    version: Named,
    name: Annotated[str, Argument(help="The tag. One that exists is moved.")],
    remove: Annotated[bool, Option("--remove", help="Take the tag off.")] = False,
) -> None:
    """Give a version a name. `sft gc` spares it."""
    if remove:
        versions.untag(Store(url), version, name)
        print(f"Removed the tag {name}.")
    else:
        tagged, before = versions.tag(Store(url), version, name)
        print(
            f"Tagged {tagged} as {name}." + (f" The tag moved from {before}." if before not in (None, tagged) else "")
        )


def rollback(url: Url, version: Named) -> None:
    """Make a version the latest again."""
    latest, held = versions.roll_back(Store(url), version)
    print(f"{latest} is the latest.")
    if held:
        print(f"A build that gives the rows of {' or '.join(held)} again publishes them only with --force.")


def verify(url: Url, version: Version = None) -> None:
    """Check every file of a version against its manifest."""
    from sft_core.store import upkeep

    store = Store(url)
    manifest = read_manifest(store, version)
    if problems := upkeep.verify(store, manifest):
        lines = [f"Version {manifest.version} is damaged:", *(f"  {file}: {what}" for file, what in problems.items())]
        raise SftError("\n".join([*lines, "Run `sft prepare` again, with the same input and recipe, to repair it."]))
    print(f"Version {manifest.version} is whole: all {len(manifest.files()):,} files match.")


def gc(
    url: Url,
    keep: Annotated[int, Option(min=1, help="How many of the newest versions to keep, beside those tagged or in use.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List what would go, and remove nothing.")] = False,
) -> None:
    """Remove old versions, and the files that only they need."""
    from sft_core.store import upkeep

    store = Store(url)
    garbage = upkeep.collect_garbage(store, keep, dry_run)
    if garbage.build_running:
        print("A build is running, and may reuse any file. Nothing was removed: run this again later.")
        return
    for name in garbage.files if dry_run else ():
        print(store.url(name))
    size = f"{len(garbage.files):,} files ({sum(garbage.files.values()) / 1e6:,.1f} MB)"
    print(f"{'Would remove' if dry_run else 'Removed'} {size}. Versions kept: {', '.join(garbage.kept)}.")
