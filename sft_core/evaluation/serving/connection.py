"""JSON requests to the one address that the user gave: no redirect is followed, and no proxy is used."""

import os
import ssl
import time
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from sft_core import progress
from sft_core.errors import SftError, TransientError, first_line

Parsed = TypeVar("Parsed", bound=BaseModel)
KEY_VARIABLE = "SFT_API_KEY"
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 30, 30)
"""Two minutes, in which a server may load its model."""
TIMEOUT = httpx.Timeout(1800, connect=10)
"""A long answer from a CPU takes many minutes, and nothing comes before it is whole."""
_PAUSE_TO_MENTION = 4
_BUSY = (429, 502, 503, 504)
_CONTEXT_WORDS = ("context size", "context length", "context window", "max_model_len")


class RefusedError(SftError):
    """The server answered this request with an error. It may take another."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    def __init__(self, url: str) -> None:
        address = _checked(url)
        self.root = str(address).rstrip("/").removesuffix("/v1")
        self._key = _key_for(address)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if address.scheme == "https":
            tls.load_default_certs()  # With SSL_CERT_FILE, which httpx would leave out along with the proxies.
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),  # So nothing is left to close.
            verify=tls,
            trust_env=False,
            follow_redirects=False,
        )

    def request(self, path: str, reply: type[Parsed], body: dict[str, Any] | None = None) -> Parsed:
        """A POST if there is a body, and else a GET."""
        for pause in RETRY_SECONDS:
            try:
                return self._once(self.root + path, reply, body)
            except TransientError as error:
                if pause == _PAUSE_TO_MENTION:
                    progress.report(progress.Event("serve", message=f"Waiting for the server. {error}"))
                time.sleep(pause)
        return self._once(self.root + path, reply, body)

    def _once(self, url: str, reply: type[Parsed], body: dict[str, Any] | None) -> Parsed:
        try:
            response = self._client.request("GET" if body is None else "POST", url, json=body)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise SftError(
                f"Cannot connect to {self.root}: {first_line(error)}. Check the address, and that the server runs."
            ) from None
        except httpx.TimeoutException:
            raise SftError(f"{url} gave no answer in {TIMEOUT.read:.0f} seconds. Check the server's log.") from None
        except httpx.HTTPError as error:
            raise TransientError(f"{url} broke off: {self._quoted(str(error))}. Check the server's log.") from None
        found = _json_object(response)
        if not response.is_success:
            raise self._explain(url, response, found or {})
        try:
            return reply.model_validate(found)
        except ValidationError:
            problem = "is not JSON" if found is None else "lacks the usual fields"
            raise RefusedError(
                f"The answer of {url} {problem}: {self._quoted(response.text)}. "
                "Give the address of an OpenAI-compatible API.",
                response.status_code,
            ) from None

    def _explain(self, url: str, response: httpx.Response, found: dict[str, Any]) -> SftError:
        status, error = response.status_code, found.get("error", found)
        detail = str(error.get("message") or response.text if isinstance(error, dict) else error)
        said = f"{url} answered {status}: {self._quoted(detail or response.reason_phrase)}."
        if response.is_redirect:
            target = self._quoted(response.headers.get("location", "").partition("?")[0])
            return SftError(f"{url} redirects to {target}, and no redirect is followed. Give the final address.")
        if status in (401, 403):
            message = f"{said} {'Check the key in' if self._key else 'Put its key in'} {KEY_VARIABLE}."
            return SftError(message) if status == 401 else RefusedError(message, status)  # A gateway may bar one route.
        if status in _BUSY:
            return TransientError(f"{said} It may be loading its model, or be overloaded.")
        if any(words in detail.lower() for words in _CONTEXT_WORDS):
            return SftError(f"{said} Give it a larger context: --ctx-size in llama.cpp, or --max-model-len in vLLM.")
        remedy = "Check the address and --served-model." if status == 404 else "Check the server's log."
        return RefusedError(f"{said} {remedy}", status)

    def _quoted(self, text: str) -> str:
        """Some servers repeat the key that they refuse."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300].rstrip(".")


def _json_object(response: httpx.Response) -> dict[str, Any] | None:
    try:
        found = response.json()
    except ValueError:
        return None
    return found if isinstance(found, dict) else None


def _checked(url: str) -> httpx.URL:
    """No error quotes the URL, since a wrong one may hold a password anywhere."""
    if any(mark in url for mark in "@?#"):
        raise SftError(f"The endpoint's URL must not hold credentials or a query. Put the key in {KEY_VARIABLE}.")
    address = _parsed(url)
    if address.scheme not in ("http", "https") or not address.host or (address.port or 0) > 65535:
        raise SftError("The endpoint is no HTTP address. Write it as http://HOST:PORT/v1.")
    return address


def _parsed(url: str) -> httpx.URL:
    try:
        return httpx.URL(url.strip())
    except (httpx.InvalidURL, ValueError):
        return httpx.URL()


def _key_for(address: httpx.URL) -> str:
    """OPENAI_API_KEY is often set for another service, so it goes only to the address that it is set with."""
    paired = _parsed(os.environ.get("OPENAI_BASE_URL", ""))
    is_paired = (paired.scheme, paired.netloc) == (address.scheme, address.netloc)
    name = "OPENAI_API_KEY" if is_paired and not os.environ.get(KEY_VARIABLE) else KEY_VARIABLE
    key = os.environ.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SftError(f"{name} holds a character that no key has. Set it again.")
    return key
