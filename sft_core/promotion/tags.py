"""Keeps the dataset's `sft gc` off the current model's version, on whose validation rows the next model is judged.

A deployment tags a version before its model can become current, and takes the tag off once another is. So a kill
leaves a tag too many, which the next run removes, and never one too few.
"""

import contextlib
import re
import shlex
from collections.abc import Iterable

from sft_core.data.hashing import key_of
from sft_core.errors import SftError, first_line
from sft_core.promotion.models import list_models
from sft_core.store import remote, versions
from sft_core.store.current import read_current
from sft_core.store.lease import versions_in_use
from sft_core.store.manifest import VERSION_PATTERN, Tag, list_tags, manifest_path, read_if_whole, tag_path
from sft_core.store.storage import Store

_TAG = re.compile(f"model-[0-9a-f]{{8}}-{VERSION_PATTERN}")


def find_version(version: str, datasets: Iterable[str | None]) -> Store | None:
    """The first of these that has it. A version is the same in any dataset."""
    stores = (Store(url) for url in dict.fromkeys(datasets) if url)
    return next((store for store in stores if store.read_if_present(manifest_path(version))), None)


def tag_version(out: Store, version: str, datasets: Iterable[str | None]) -> str | None:
    """Gives a warning where it cannot."""
    name, dataset = _tag_name(out, version), None
    try:
        if not (dataset := find_version(version, datasets)):
            return (
                f"Version {version} is no longer in the dataset. While its model is current, no new one can be judged, "
                "so none is promoted. Prepare that version again, or choose later models with `sft rollback`."
            )
        if read_if_whole(dataset, tag_path(name), Tag) != Tag(version=version):
            versions.tag(dataset, version, name)
    except SftError as error:
        url = shlex.quote(dataset.root) if dataset else "DATASET"
        return (
            f"Version {version} cannot be tagged, so `sft gc` could remove the rows that the next model is judged on. "
            f"To keep it, run `sft tag {url} {version} {name}` with write access. {first_line(error)}."
        )
    return None


def update_tags(out: Store, dataset: str | None = None) -> None:
    """Leave this deployment's tags on the current model's version, and on those that a run or rollback is at."""
    while True:
        in_use, current = versions_in_use(out), read_current(out)  # In this order, so that none slips between.
        datasets = [dataset, current.dataset if current else None]
        needed = {*in_use, *([current.version] if current and current.version else [])}
        everywhere = {*datasets, *(model.record.dataset for model in list_models(out, current).values())}
        for url in filter(None, everywhere):
            with contextlib.suppress(SftError):  # It is read-only, or out of reach. A tag too many only takes room.
                tags = list_tags(Store(url)).items()
                ours = {name: version for name, version in tags if name == _tag_name(out, version)}
                Store(url).remove(tag_path(name) for name, version in ours.items() if version not in needed)
        if current and current.version:
            tag_version(out, current.version, datasets)
        if versions_in_use(out) <= in_use and read_current(out) == current:
            return


def tagged_by_deployments(dataset: Store) -> set[str]:
    return {version for name, version in list_tags(dataset).items() if _TAG.fullmatch(name)}


def _tag_name(out: Store, version: str) -> str:
    return f"model-{key_of(remote.resolved(out.root))[:8]}-{version}"
