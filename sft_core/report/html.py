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
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{kind} """
"""How a report begins, by which a later one of its kind knows that it may take its place."""


def claim_page(url: str, kind: str) -> None:
    folder, name = folder_and_name(url)
    claim(folder, [name], signature=_OPENING.format(kind=kind).encode())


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
    return environment.get_template(template).render(values, opening=_OPENING.format(kind=kind), subject=subject)


def write_page(url: str, page: str) -> None:
    folder, name = folder_and_name(url)
    folder.write(name, page.encode())
