"""Turns the errors of disks, S3 and the Hub into ours: each has its remedy, and says whether to try again."""

import errno
import re
from typing import Any

from sft_core.errors import AccessError, DiskFullError, SftError, ThrottledError, TransientError, first_line

_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "OperationAborted", "NoSuchUpload", "CredentialRetrievalError")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_SSO = "The SSO session has expired, or never began. Run `aws sso login`."
_EXPIRED = "The credentials have expired. Get new ones, or use a profile or role that renews them."
_REMEDIES = {
    **dict.fromkeys(("ExpiredToken", "TokenRefreshRequired"), _EXPIRED),
    **dict.fromkeys(("TokenRetrievalError", "UnauthorizedSSOTokenError", "SSOTokenLoadError"), _SSO),
    "InvalidObjectState": "It is archived in Glacier. Restore it with `aws s3api restore-object`, and wait for that.",
    "NoCredentialsError": f"Set {_KEYS}. For a public bucket, set anonymous: true on the source.",
    "ProfileNotFound": "Check the source's profile and AWS_PROFILE against `aws configure list-profiles`.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}
_PERMISSIONS = {
    "ListObjectsV2": "s3:ListBucket on the bucket",
    "DeleteObject": "s3:DeleteObject",
    **dict.fromkeys(("PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"), "s3:PutObject"),
}
_TO_READ = "s3:GetObject, and s3:ListBucket on the bucket, without which a file that is missing is refused too"
_NAMED_PERMISSION = re.compile(r'not authorized to perform:? ([\w-]+:\w+)(?: on resource: "?([^\s"]+))?')


class ConflictError(Exception):
    """A conditional write found that the file had changed."""


def explain(url: str, error: Exception) -> Exception | None:
    """None: let it pass as it is."""
    if url.startswith("s3://"):
        return _explain_s3(url, error)
    return _explain_hub(url, error) if url.startswith("hf://") else _explain_local(url, error)


def is_hub_outage(error: BaseException) -> bool:
    """transformers and the Hub's client wrap a failed request in errors of their own."""
    # The one that its release uses: httpx, or httpx2.
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined, unused-ignore]

    if status := getattr(getattr(error, "response", None), "status_code", None):
        return bool(status >= 500 or status in (408, 429))
    return isinstance(error, httpx.TransportError) or (error.__cause__ is not None and is_hub_outage(error.__cause__))


def _explain_local(url: str, error: Exception) -> SftError | None:
    if not isinstance(error, OSError) or isinstance(error, FileNotFoundError):
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Free some space, as `sft gc` does, and run this again: finished work is kept."
        return DiskFullError(f"The disk is full, at {url}. {remedy}")
    return SftError(f"Cannot use {url}: {error.strerror or error}. Check the path and its permissions.")


def _explain_s3(url: str, error: Exception) -> Exception | None:
    """s3fs gives botocore's error as the cause of an OSError, or as it is. With no response, it counts as a 500."""
    original: Any = error.__cause__ or error
    response = getattr(original, "response", None) or {"Error": {"Code": type(error).__name__}}
    status, code = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500), response["Error"].get("Code", "")
    cause = first_line(error)
    if code in ("NoSuchBucket", "InvalidBucketName", "ParamValidationError"):
        bucket = url.split("/")[2]
        return SftError(f"The bucket {bucket} does not exist. Create it, or check its name and AWS_ENDPOINT_URL.")
    if code in ("PreconditionFailed", "ConditionalRequestConflict"):
        return ConflictError()
    if status == 429 or re.search("Throttl|SlowDown", code):
        return _throttled(url, cause, response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("retry-after"))
    if code not in _TRANSIENT_CODES:
        if isinstance(error, FileNotFoundError):
            return None
        if remedy := _s3_remedy(status, code, getattr(original, "operation_name", ""), error):
            return AccessError(f"No access to {url}: {cause}. {remedy}")
        if (400 <= status < 500 and status != 408) or status == 501 or isinstance(error, ValueError):
            return SftError(f"The request for {url} was refused: {cause}. Check the URL and AWS_ENDPOINT_URL.")
        if status == 507:
            return SftError(f"The storage behind {url} is full. Free some space and run this again.")
    return TransientError(f"Cannot reach {url}: {cause}. Check the network and AWS_ENDPOINT_URL, then run this again.")


def _s3_remedy(status: int, code: str, operation: str, error: Exception) -> str | None:
    if code in _REMEDIES:
        return _REMEDIES[code]
    if "credentials are still expired" in str(error):  # botocore's RuntimeError, for those in the environment.
        return _EXPIRED
    if "AccessDenied" in code:
        return f"The credentials in {_KEYS}, or the source's profile, need {_denied(code, operation, str(error))}."
    if code.startswith("KMS.") and status < 500:
        return "Check that the KMS key of the bucket or file exists, is enabled, and lies in the bucket's region."
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in code or "Token" in code:
        return f"Check the credentials in {_KEYS}."
    return None


def _denied(code: str, operation: str, message: str) -> str:
    """The permission that the server names, or else the one that the request takes."""
    if named := _NAMED_PERMISSION.search(message):
        return f"{named[1]} on {named[2]}" if named[2] else named[1]
    permission = _PERMISSIONS.get(operation, _TO_READ)
    if code.startswith("KMS.") or re.search(r"\bKMS\b|\bkms:|customer master key", message):
        return f"{'kms:GenerateDataKey and ' if permission == 's3:PutObject' else ''}kms:Decrypt on the KMS key"
    return permission


def _explain_hub(url: str, error: Exception) -> SftError | None:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    original, cause = error.__cause__ or error, first_line(error)
    response: Any = getattr(original, "response", None)
    status = getattr(response, "status_code", 500)
    if isinstance(original, GatedRepoError):
        return SftError(f"{url} is gated. Accept its terms on the Hub, and set HF_TOKEN to a token of that account.")
    if isinstance(original, RepositoryNotFoundError):
        return SftError(
            f"{url} is private, or does not exist. Set HF_TOKEN to a token that may read it, or check the name."
        )
    if status == 429:
        reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
        return _throttled(url, cause, response.headers.get("Retry-After") or (reset and reset[1]))
    if isinstance(error, FileNotFoundError):
        return None
    if status in (401, 403):
        return AccessError(f"No access to {url}: {cause}. Check the credentials in HF_TOKEN.")
    if (400 <= status < 500 and status != 408) or isinstance(error, ValueError):
        return SftError(f"The request for {url} was refused: {cause}. Check the URL and HF_ENDPOINT.")
    return TransientError(f"Cannot reach {url}: {cause}. Check the network and HF_ENDPOINT, then run this again.")


def _throttled(url: str, cause: str, seconds: str | None) -> ThrottledError:
    error = ThrottledError(f"Cannot reach {url}: {cause}. It takes no more requests now. Run this again later.")
    error.seconds = float(seconds) if seconds and seconds.isdigit() else 0.0
    return error
