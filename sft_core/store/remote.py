"""File systems behind URLs. All I/O passes through `attempt`, which retries transient errors and explains the rest."""

import io
import os
import random
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import fsspec
import xxhash

from sft_core.errors import SftError, ThrottledError, TransientError
from sft_core.store import failures

T = TypeVar("T")
OnRead = Callable[[int, int], None]
"""Is told where each read starts and ends."""
RETRY_SECONDS = (0.2, 0.4, 0.8, 1.6)
READ_BYTES = 4 << 20
_JITTER = random.Random()  # Its own, so that a retry leaves a training run's random state alone.
_LOCAL = fsspec.filesystem("file")
PATIENCE_SECONDS = 900
"""With a service that throttles."""
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


class Access(NamedTuple):
    """Whose credentials read from S3. By default, the environment's."""

    anonymous: bool = False
    profile: str | None = None


OWN = Access()


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def absolute(url: str) -> str:
    return os.path.abspath(os.path.expanduser(url.removeprefix("file://"))) if is_local(url) else url.rstrip("/")


def resolved(url: str) -> str:
    """One spelling for all the paths, and links, that lead to a file."""
    return os.path.realpath(absolute(url)) if is_local(url) else absolute(url)


def locate(url: str, access: Access = OWN) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path inside it."""
    if is_local(url):
        return _LOCAL, absolute(url)
    scheme, _, path = url.partition("://")
    if scheme not in ("s3", "hf"):
        raise SftError(f"{scheme}:// URLs are not supported. Use a local path, s3://… or, to read, hf://datasets/…")
    environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "HF_"))))
    return _connect(scheme, access, os.getpid(), environment), path.rstrip("/")


@cache
def _connect(scheme: str, access: Access, pid: int, environment: object) -> Any:
    """One client for each process, since a forked one is unusable, and for each set of credentials."""
    if scheme == "hf":
        from huggingface_hub import HfFileSystem

        return HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True)
    # botocore finds the endpoint, wherever it is configured. An anonymous client looks for no credentials meanwhile.
    probe = _s3_client(access._replace(anonymous=True))
    if (urlsplit(probe.s3.meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS):
        return _s3_client(access, probe.session)
    # Other stores, such as Google's, refuse the CRC32 headers that botocore sends by default.
    profile = probe.session.get_scoped_config()
    unset = [name for name in _CHECKSUM_SETTINGS if name not in profile and f"AWS_{name.upper()}" not in os.environ]
    return _s3_client(access, probe.session, **dict.fromkeys(unset, "when_required"))


def _s3_client(access: Access, session: Any = None, **settings: str) -> Any:
    import s3fs

    # Retries are left to `attempt`. botocore's own cover neither a body that is cut short nor the Hub, and nested
    # inside those of s3fs they would take minutes to give up.
    config = {"retries": {"total_max_attempts": 1}, "connect_timeout": 10, "read_timeout": 60, **settings}
    client = s3fs.S3FileSystem(
        anon=access.anonymous,
        profile=access.profile,
        session=session,
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs=config,
        max_concurrency=1,  # Or a read would be several requests, which could see different contents.
    )
    client.retries = 2
    return client


def attempt(url: str, action: Callable[[Any, str], T], access: Access = OWN) -> T:
    """Run `action(filesystem, path)`. A missing file stays a FileNotFoundError, which callers give a meaning."""

    def once() -> T:
        try:
            return action(*locate(url, access))
        except SftError:
            raise
        except Exception as error:
            explained = failures.explain(url, error)
            if explained is None:
                raise
            raise explained from error

    return retrying(once)


def retrying(action: Callable[[], T]) -> T:
    """Repeat a request after a transient error, and for much longer while the service throttles."""
    pauses, waited = iter(RETRY_SECONDS), 0.0
    while True:
        try:
            return action()
        except ThrottledError as error:
            pause = error.seconds or min(0.2 + waited, 20)
            if (waited := waited + pause) > PATIENCE_SECONDS:
                raise
        except TransientError:
            if (pause := next(pauses, -1)) < 0:
                raise
        wait(pause)


def wait(seconds: float) -> None:
    """A little longer than that, so that clients that failed together do not try again together."""
    time.sleep(seconds * _JITTER.uniform(1, 1.5))


def read(url: str, start: int | None = None, end: int | None = None, access: Access = OWN) -> bytes:
    def fetch(filesystem: Any, path: str) -> bytes:
        if not url.startswith("s3://"):  # The Hub's cat_file reads ahead by megabytes, and the local one is slow.
            with open(path, "rb", 4096) if is_local(url) else filesystem.open(path, cache_type="none") as file:
                file.seek(start or 0)
                return bytes(file.read(-1 if end is None else end - (start or 0)))
        try:
            return bytes(filesystem.cat_file(path, start=start, end=end))
        except OSError as error:
            if "InvalidRange" not in str(error.__cause__):
                raise
            return b""  # Past the end of a file that was cut short, S3 fails where a disk gives nothing.

    return attempt(url, fetch, access)


def info(filesystem: Any, path: str, **options: Any) -> dict[str, Any]:
    """S3 answers a HEAD request without a reason. So where it refuses one, a GET asks for the reason."""
    try:
        return dict(filesystem.info(path, **options))
    except OSError as error:
        if getattr(error.__cause__, "operation_name", "") == "HeadObject":
            try:
                filesystem.cat_file(path, start=0, end=1)
            except FileNotFoundError:
                pass  # As for any folder, so it does not explain the failure.
            except PermissionError:
                # A folder is no object, so a policy on its files refuses it. A file lists as itself.
                if filesystem.ls(path) in ([], [path]):
                    raise
                return {"name": path, "type": "directory"}
        raise


def stamp(entry: dict[str, Any]) -> str:
    """Changes whenever the file is written. Locally that takes the inode's change time, which no program can keep."""
    if tag := entry.get("ETag") or entry.get("blob_id"):
        return f"{entry['size']}-{tag.strip(chr(34))}"
    status = os.stat(entry["name"])
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def current_stamp(url: str, access: Access = OWN) -> str:
    options = {"expand_info": True} if url.startswith("hf://") else {}  # Or the Hub leaves out the file's hash.
    return attempt(url, lambda filesystem, path: stamp(info(filesystem, path, refresh=True, **options)), access)


def fingerprint(url: str, known_stamp: str | None = None) -> str:
    """Stands for a file's content: a hash of a local file, or the ETag of a remote one, which needs no download."""
    if not is_local(url):
        return known_stamp or current_stamp(url)

    def digest(_: Any, path: str) -> str:
        state = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while data := file.read(1 << 20):
                state.update(data)
        return state.hexdigest()

    return attempt(url, digest)


def has_fingerprint(url: str, expected: str) -> bool:
    try:
        return fingerprint(url) == expected
    except FileNotFoundError:
        return False


class RangeFile(io.RawIOBase):
    """A seekable file that fetches exactly the bytes asked for.

    So does `fs.open(cache_type="none")`, but its reads would bypass `attempt`, and so its retries and explanations.
    """

    def __init__(self, url: str, size: int, on_read: OnRead | None = None, access: Access = OWN) -> None:
        self._url, self._size, self._on_read, self._access = url, size, on_read, access
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        data = read(self._url, start, end, self._access) if start < end else b""
        buffer[: len(data)] = data
        self._position += len(data)
        if self._on_read:
            self._on_read(start, self._position)
        return len(data)
