"""The writes to S3 that s3fs has no call for: in parts that are each retried alone, and on a condition."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sft_core.errors import SftError, TransientError
from sft_core.store import remote
from sft_core.store.failures import ConflictError

PART_BYTES = 32 << 20
_MOST_PARTS, _THREADS = 10_000, 4
_MOST_RACES = 500
Change = Callable[[bytes | None], bytes | None]
"""From a file's content to its new one. None is a missing file, or no change."""


def _call(url: str, method: str, **arguments: Any) -> Any:
    bucket, key = url.removeprefix("s3://").split("/", 1)
    return remote.attempt(url, lambda s3, _: s3.call_s3(method, Bucket=bucket, Key=key, **arguments))


def put(url: str, size: int, read: Callable[[int, int], bytes]) -> None:
    """`read(start, end)` gives the content."""
    if size <= 3 * PART_BYTES:
        _call(url, "put_object", Body=read(0, size))
        return
    part_size = max(PART_BYTES, -(-size // _MOST_PARTS))
    upload = _call(url, "create_multipart_upload")["UploadId"]

    def send(start: int) -> dict[str, Any]:
        number, body = start // part_size + 1, read(start, start + part_size)
        answer = _call(url, "upload_part", UploadId=upload, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    try:
        with ThreadPoolExecutor(_THREADS) as threads:
            parts = list(threads.map(send, range(0, size, part_size)))
        _call(url, "complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
    except BaseException:
        with contextlib.suppress(SftError):  # Or the parts would be paid for.
            _call(url, "abort_multipart_upload", UploadId=upload)
        raise


def update(url: str, change: Change) -> None:
    """`change` runs again whenever another writer came between. A store that refuses with no such cause is given up."""
    tag, before = _read_with_tag(url)
    pauses = iter(remote.RETRY_SECONDS)
    for _ in range(_MOST_RACES):
        after = change(before)
        if after is None or _replace(url, tag, after):
            return
        refused, (tag, before) = before, _read_with_tag(url)
        if before != refused:
            pauses = iter(remote.RETRY_SECONDS)
        elif (pause := next(pauses, None)) is not None:
            remote.wait(pause)
        else:
            raise SftError(
                f"Cannot write {url}: the store refuses each conditional write, though no other writer changes the "
                "file. Check that it supports If-Match and If-None-Match, and that no proxy rewrites its ETags."
            )
    raise TransientError(f"Cannot write {url}: other writers keep changing it. Run this again when they are done.")


def _read_with_tag(url: str) -> tuple[str | None, bytes | None]:
    """The ETag is read first, so that it is never newer than the content."""
    try:
        return _tag(url), remote.read(url)
    except FileNotFoundError:
        return None, None


def _tag(url: str) -> str:
    try:
        return str(_call(url, "head_object")["ETag"])
    except TransientError:
        raise
    except SftError:
        remote.read(url)  # S3 refuses a HEAD request without a reason, and gives one for a GET.
        raise


def _replace(url: str, tag: str | None, data: bytes) -> bool:
    """Write if the file still has this ETag, or with None if it is still missing. Says whether it did."""
    if tag is None:
        return _put_if(url, data, IfNoneMatch="*")
    try:
        # Some stores, such as DigitalOcean's, give an ETag in quotes and match it only without them.
        bare = tag.removeprefix("W/").strip('"')
        return _put_if(url, data, IfMatch=tag) or (_tag(url) == tag and _put_if(url, data, IfMatch=bare))
    except FileNotFoundError:
        return False


def _put_if(url: str, data: bytes, **condition: str) -> bool:
    try:
        _call(url, "put_object", Body=data, **condition)
    except ConflictError:
        return False
    except SftError as error:
        if "NotImplemented" not in str(getattr(error.__cause__, "__cause__", "")):
            raise
        _call(url, "put_object", Body=data)  # Some servers have no conditions. There, the last writer wins.
    return True
