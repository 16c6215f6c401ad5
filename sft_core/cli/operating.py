"""The commands that compare, mark, check and remove versions, and the models of a deployment."""

import datetime
import shlex
from typing import Annotated

import orjson
from typer import Argument, Option

from sft_core.cli.options import Json, Out, Url, UrlOrOut, Version
from sft_core.errors import SftError
from sft_core.store import versions
from sft_core.store.current import CURRENT, read_current
from sft_core.store.ledgers import read_to_compare
from sft_core.store.manifest import LATEST, read_manifest
from sft_core.store.storage import Store

Named = Annotated[str, Argument(help="A version, 4 or more of its first digits, a tag, or latest.")]


def diff(url: Url, old: Named, new: Named, json: Json = False) -> None:
    """Show the rows and settings that differ between two versions."""
    from sft_core.report import terminal
    from sft_core.report.changes import describe_diff
    from sft_core.report.rows import viewer_of
    from sft_core.store.diff import diff as compare

    store = Store(url)
    before, after = read_to_compare(store, old), read_to_compare(store, new)
    found = compare(store, before, after)
    if json:
        print(found.model_dump_json(indent=2))
        return
    console = terminal.make_console()
    has_edits = any(source.edits for source in found.sources.values())
    for line in describe_diff(found, viewer_of(store, after) if has_edits else None):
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


def rollback(url: UrlOrOut, version: Named) -> None:
    """Make a version the latest again, or a deployment's model the current one: any of them, or "base"."""
    from sft_core.promotion.tags import tagged_by_deployments

    if out := _deployment(url):
        _roll_back_model(out, version)
        return
    latest, held = versions.roll_back(Store(url), version)
    print(f"{latest} is the latest.")
    if held:
        print(f"A build that gives the rows of {' or '.join(held)} again publishes them only with --force.")
        for trained_on in sorted(tagged_by_deployments(Store(url)) & set(held)):
            print(f"A deployment may be serving the model of {trained_on}. To undo that, roll back its `out` too.")


def _roll_back_model(out: Store, name: str) -> None:
    from sft_core.promotion.rollback import roll_back
    from sft_core.report import terminal

    current, held, warning = roll_back(out, name)
    terminal.say(terminal.make_console(), f"{current.model} is the current model.")
    if held:
        print(f"No run will promote {' or '.join(held)}. A version that is published later is judged as usual.")
    terminal.show_warnings(terminal.make_console(stderr=True), [warning] if warning else [])


def verify(url: Url, version: Version = None) -> None:
    """Check every file of a version against its manifest, and the scores of its rows."""
    from sft_core.store import upkeep

    store = Store(url)
    manifest = read_manifest(store, version)
    if problems := upkeep.verify(store, manifest):
        lines = [f"Version {manifest.version} is damaged:", *(f"  {file}: {what}" for file, what in problems.items())]
        raise SftError("\n".join([*lines, "Run `sft prepare` again, with the same input and recipe, to repair it."]))
    scores = upkeep.verify_scores(store, manifest)
    if damaged := [f"  {file}: checksum differs" for file, is_whole in scores.items() if not is_whole]:
        lines = [f"The rows of version {manifest.version} are whole, and some of their scores are damaged:", *damaged]
        raise SftError("\n".join([*lines, "Run `sft score` again with their model to repair them, or remove them."]))
    of_scores = f" So do {len(scores):,} of scores." if scores else ""
    print(f"Version {manifest.version} is whole: all {len(manifest.files()):,} files match.{of_scores}")


def gc(
    url: UrlOrOut,
    keep: Annotated[int, Option(min=1, help="How many versions or models to keep, beside those tagged or in use.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List what would go, and remove nothing.")] = False,
) -> None:
    """Remove old versions, and the files that only they need. Or remove a deployment's old models."""
    from sft_core.promotion.gc import collect_models
    from sft_core.store.upkeep import collect_garbage

    out = _deployment(url)
    store = out or Store(url)
    garbage = (collect_models if out else collect_garbage)(store, keep, dry_run)
    if garbage.build_running:
        print("A build is running, and may reuse any file. Nothing was removed: run this again later.")
        return
    for name in garbage.files if dry_run else ():
        print(store.url(name))
    size = f"{len(garbage.files):,} files ({sum(garbage.files.values()) / 1e6:,.1f} MB)"
    kept = f"{'Models' if out else 'Versions'} kept: {', '.join(garbage.kept)}"
    print(f"{'Would remove' if dry_run else 'Removed'} {size}. {kept}.")


def models(url: Out, json: Json = False) -> None:
    """List a deployment's models from new to old, with what was decided of each."""
    from sft_core.promotion.models import list_models, status
    from sft_core.report import terminal

    out = Store(url.removesuffix(f"/{CURRENT}"))
    current = read_current(out)
    found = [
        {
            "version": model.version,
            "model": model.url,
            "status": status(model, current),
            "trained": f"{datetime.datetime.fromtimestamp(model.trained, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}",
            "reason": model.decision.reason if model.decision else "",
        }
        for model in reversed(list_models(out, current).values())
    ]
    if not (found or current):
        raise SftError(f"There are no models at {out.root}. Give the `out` under `train` in a deployed recipe.")
    if json:
        listing = {"current": current.model if current else None, "models": found}
        print(orjson.dumps(listing, option=orjson.OPT_INDENT_2).decode())
        return
    console = terminal.make_console()
    none = f"none yet. The next run chooses one, and so does `sft rollback {shlex.quote(out.root)} VERSION`."
    terminal.say(console, f"{current.model}. {current.reason}" if current else none, "Current: ", "bold")
    for model in found:
        terminal.say(console, "{version}  {trained}  {status:10}  {reason}".format_map(model).rstrip())


def _deployment(url: str) -> Store | None:
    """The folder of models that a URL names, if it names one. Beside a dataset, they go by URL/current.json."""
    from sft_core.promotion.models import is_deployment

    if url.endswith(f"/{CURRENT}"):
        return Store(url.removesuffix(f"/{CURRENT}"))
    store = Store(url)
    return store if store.read_if_present(LATEST) is None and is_deployment(store) else None
