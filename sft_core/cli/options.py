"""Options that several commands share, and that are no settings."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sft_core.config.settings import refuse_credentials
from sft_core.errors import SftError


def _url(value: str) -> str:
    try:
        return refuse_credentials(value)
    except ValueError as error:
        raise SftError(f"{error}.") from None


Url = Annotated[str, Argument(metavar="URL", help="The dataset: a local folder or s3://bucket/prefix.", callback=_url)]
UrlOrOut = Annotated[
    str, Argument(metavar="URL", help="A dataset, or the `out` of a deployment's training.", callback=_url)
]
Out = Annotated[str, Argument(metavar="OUT", help="The `out` of a deployment's training.", callback=_url)]
Version = Annotated[str | None, Option(help="A version, 4 or more of its first digits, or a tag. Default: the latest.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Direct = Annotated[bool, Option("--direct", help="Run without Prefect.")]
Overwrite = Annotated[bool, Option("--force", help="Overwrite a file that this command did not write.")]
Dask = Annotated[str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")]
Inputs = Annotated[list[str] | None, Argument(metavar="INPUT", help="Files, folders or globs. Each is one source.")]
RecipeFile = Annotated[Path | None, Option("--recipe", metavar="FILE.yaml", help="Settings; options override them.")]
