"""What the HTML reports share: each is one file with no script, that loads nothing."""

from typing import Any

import jinja2

from sft_core.report.spans import printable
from sft_core.store.outputs import claim, folder_and_name

_OPENING = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'{policy}">
<title>{kind} """
"""How a report begins, by which a later one of its kind knows that it may take its place."""
_POLICIES = {False: "", True: "; img-src data:"}
"""By whether a page has pictures, which it holds itself."""


def claim_page(url: str, kind: str) -> None:
    folder, name = folder_and_name(url)
    claim(
        folder,
        [name],
        signature=tuple(_OPENING.format(kind=kind, policy=policy).encode() for policy in _POLICIES.values()),
    )


def render_page(template: str, kind: str, subject: str, **values: Any) -> str:
    """The template extends frame.html."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sft_core.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"n": "{:,}".format, "percent": "{:.1%}".format, "printable": printable}
    opening = _OPENING.format(kind=kind, policy=_POLICIES[values.get("has_pictures", False)])
    return environment.get_template(template).render(values, opening=opening, subject=subject)


def write_page(url: str, page: str) -> None:
    folder, name = folder_and_name(url)
    folder.write(name, page.encode())
