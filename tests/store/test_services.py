"""S3 and the Hub as they really behave: their throttling, their refusals and their credentials."""

import http.server
import json
import random
import time
from collections import Counter

import boto3
import pytest

from sft_core import SftError
from sft_core.errors import TransientError
from sft_core.store import remote, s3_writes
from sft_core.store.storage import Store
from tests.servers import KEY, SECRET, s3_error, s3_server, serving
from tests.support import BYTES, chats

LINES = "\n".join(map(json.dumps, chats(5))).encode()


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(remote, "time", type("Clock", (), {"sleep": taken.append}))
    return taken


@pytest.fixture
def read(build):
    return lambda source, **settings: build(None, BYTES, sources=[source], template="plain", **settings)


def answering(answers):
    """A handler that gives the next answer to each request, and the last from then on."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answers.pop(0) if len(answers) > 1 else answers[0]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler


def test_only_the_part_that_failed_is_sent_again(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3_writes, "PART_BYTES", 5 << 20)
    data, sent = random.Random(0).randbytes(16 << 20), Counter()

    def fail_once(method, path):
        if "partNumber=" in path:
            sent[number := path.partition("partNumber=")[2][0]] += 1
            return s3_error(500, "InternalError") if (number, sent[number]) == ("2", 1) else None
        return None

    proxy.intercept = fail_once
    Store(bucket).write("large", data)
    assert (sent, Store(bucket).read("large") == data) == ({"1": 1, "2": 2, "3": 1, "4": 1}, True)


@pytest.mark.parametrize(
    "answer", [s3_error(400, "KMS.ThrottlingException"), s3_error(429, "Busy", **{"Retry-After": 30})]
)
def test_throttling_is_waited_out_and_not_for_ever(bucket, proxy, pauses, answer):
    proxy.intercept = lambda *_: answer if len(pauses) < 12 else None
    Store(bucket).write("a", b"data")
    assert (Store(bucket).read("a"), sum(pauses) > 100) == (b"data", True)
    assert min(pauses) >= answer[1].get("Retry-After", 0)
    proxy.intercept = lambda *_: answer
    with pytest.raises(TransientError, match="later"):
        Store(bucket).read("a")


def test_a_failed_fetch_of_a_containers_credentials_is_retried(bucket, monkeypatch, tmp_path):
    Store(bucket).write("a", b"data")
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "", "Expiration": "2999-01-01T00:00:00Z"}
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    with serving(answering([(500, {}, b"")] * 7 + [(200, {}, json.dumps(keys).encode())])) as url:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, str(tmp_path / "none"))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        assert Store(bucket).read("a") == b"data"


@pytest.mark.parametrize(
    ("refused", "answer", "remedy"),
    [
        (lambda method, path: True, s3_error(400, "ExpiredToken"), "credentials have expired"),
        (lambda method, path: "list-type" in path, s3_error(403, "AccessDenied"), "need s3:ListBucket"),
        (lambda method, path: "a.jsonl" not in path, s3_error(403, "AccessDenied"), "need s3:ListBucket"),
        (lambda method, path: method == "GET" and "a.jsonl" in path, s3_error(403, "InvalidObjectState"), "Glacier"),
    ],
)
def test_a_refusal_has_its_own_remedy(bucket, proxy, read, refused, answer, remedy):
    Store(bucket).write("raw/a.jsonl", LINES)
    proxy.intercept = lambda method, path: answer if refused(method, path) else None
    with pytest.raises(SftError, match=remedy) as caught:
        read(f"{bucket}/raw")
    assert not isinstance(caught.value, TransientError)


def test_an_sso_session_that_has_ended_says_to_log_in(bucket, read, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        "[profile work]\nsso_start_url=http://127.0.0.1:9\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=r\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(SftError, match="aws sso login"):
        read({"path": f"{bucket}/raw", "profile": "work"})
    with pytest.raises(SftError, match="list-profiles"):
        read({"path": f"{bucket}/raw", "profile": "other"})


def test_a_public_bucket_needs_no_keys(bucket, read, monkeypatch, tmp_path):
    name = bucket.removeprefix("s3://")
    # MinIO goes by the policy. moto checks a HEAD request against "s3:HeadObject", which no real policy can grant,
    # and then goes by the object's ACL.
    boto3.client("s3").put_object(Bucket=name, Key="raw/a.jsonl", Body=LINES, ACL="public-read")
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    boto3.client("s3").put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    with_keys = read(f"{bucket}/raw").summary.version
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(variable)
    with pytest.raises(SftError, match="anonymous: true"):
        read(f"{bucket}/raw")
    assert read({"path": f"{bucket}/raw", "anonymous": True}).summary.version == with_keys


def test_input_and_output_lie_under_two_accounts(bucket, s3_endpoint, read, monkeypatch, tmp_path):
    with s3_server(tmp_path, key="their-key") as theirs:
        (tmp_path / "config").write_text(
            f"[default]\nendpoint_url={s3_endpoint}\n"
            f"[profile theirs]\nendpoint_url={theirs}\naws_access_key_id=their-key\naws_secret_access_key={SECRET}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        client = boto3.Session(profile_name="theirs").client("s3")
        client.create_bucket(Bucket="raw")
        client.put_object(Bucket="raw", Key="a.jsonl", Body=LINES)
        built = read({"path": "s3://raw/a.jsonl", "profile": "theirs"}, out=bucket)
    assert len(built.rows) == 5
    assert "their" not in built.manifest.model_dump_json()


def test_a_server_without_conditional_writes_still_publishes(bucket, proxy):
    refusals = [s3_error(501, "NotImplemented")]
    proxy.intercept = lambda method, path: refusals.pop() if method == "PUT" and refusals else None
    Store(bucket).update("a", lambda _: b"data")
    assert (Store(bucket).read("a"), refusals) == (b"data", [])


def test_the_hub_is_waited_for_and_a_private_dataset_names_the_token(read, monkeypatch, pauses):
    busy = 429, {"RateLimit": '"api";r=0;t=55'}, b""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with serving(answering([busy] * 10 + [(401, {"X-Error-Code": "RepoNotFound"}, b"")])) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(SftError, match=r"is private.*HF_TOKEN"):
            read("hf://datasets/org/secret")
    assert min(pauses) >= 55
