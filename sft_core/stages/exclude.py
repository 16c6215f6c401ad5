"""The exclude stage: removes the records that files from `sft suspects` name, by their content.

It follows the split, so that no removal moves a record to the other side. It precedes dedup, so that no copy of an
excluded record takes its place.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from sft_core.errors import SftError
from sft_core.stages.frames import Build, FrameStage, Records, among, reject_each
from sft_core.store import remote
from sft_core.store.identities import IDENTITY_PATTERN

_REMEDY = "Keep or delete whole lines of what `sft suspects` printed."


class Exclusion(NamedTuple):
    identity: str
    file: str
    line: int


def read_exclusions(url: str) -> Iterator[Exclusion]:
    try:
        data = remote.read(url)
    except FileNotFoundError:
        raise SftError(f"exclude: there is no file {url}. Check the path.") from None
    for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").split("\n"), 1):
        if line.strip():
            try:
                identity = json.loads(line)["content"]
            except ValueError:
                raise SftError(f"{url}:{number}: this is no line of JSON. {_REMEDY}") from None
            except (KeyError, TypeError):
                identity = None
            if not (isinstance(identity, str) and re.fullmatch(IDENTITY_PATTERN, identity)):
                raise SftError(f'{url}:{number}: it has no "content", the hash that tells its record. {_REMEDY}')
            yield Exclusion(identity, url, number)


@dataclass(frozen=True)
class Exclude(FrameStage):
    name = "exclude"
    expected_reasons = ("excluded",)

    exclude: list[Exclusion]

    def run(self, records: Records, build: Build) -> Records:
        if not self.exclude:
            return records
        listed = pl.DataFrame(self.exclude, ["identity", "file", "line"], orient="row")
        found = self._matches(records, build).join(listed, on="identity").sort("id", "file")
        if len(unmatched := listed.join(found, on="identity", how="anti", maintain_order="left")):
            _, file, line = unmatched.row(0)
            build.warnings.append(
                f"{len(unmatched):,} line(s) under exclude match no record, such as {file}:{line}. "
                "Their records have been edited or removed, or are now read in another way."
            )
        found = found.unique("id", keep="first", maintain_order=True)
        return records.update(
            lambda own, listed: reject_each(own, listed["id"], "excluded", "it is listed in " + listed["file"] + "."),
            records.scatter(found["id", "file"]),
        )

    def _matches(self, records: Records, build: Build) -> pl.DataFrame:
        """The `id` of each record that an `identity` may name."""
        identities = {each.identity for each in self.exclude}
        highs = pl.Series([int(text[:16], 16) for text in identities if len(text) == 32], dtype=pl.UInt64)
        columns = "id", "content_hash_hi", "content_hash_lo"
        keys = records.collect(lambda part: part.records().filter(among("content_hash_hi", highs)).select(columns))
        found = [(number, f"{high:016x}{low:016x}") for number, high, low in keys.rows()]
        if of_rows := [int(text, 16) for text in identities if len(text) == 16]:
            found += [(number, f"{ids_hash:016x}") for number, ids_hash in build.contents.with_rows(of_rows)]
        return pl.DataFrame(found, {"id": pl.Int64, "identity": pl.String}, orient="row")
