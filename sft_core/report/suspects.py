"""The HTML report of `sft suspects`: each record beside what the model would have said."""

from collections import Counter

from sft_core.data.results import Suspect
from sft_core.report.html import claim_page, render_page, write_page
from sft_core.store.manifest import Manifest

_KIND = "Suspects"


def claim_suspects_report(url: str) -> None:
    """Raise SftError if the file is there and is no such report. Call it before any work."""
    claim_page(url, _KIND)


def write_suspects_report(suspects: list[Suspect], manifest: Manifest, model: str, url: str) -> None:
    by_source = Counter(suspect.source for suspect in suspects)
    values = {"suspects": suspects, "manifest": manifest, "model": model, "by_source": by_source}
    write_page(url, render_page("suspects.html", _KIND, manifest.version, **values))
