"""S3 and the Hub as they really behave: their throttling, their refusals and their credentials."""

import http.server
import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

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


def test_a_folder_whose_first_lookup_fails_is_not_taken_for_missing(bucket, proxy, read):
    Store(bucket).write("raw/a.jsonl", LINES)
    failures = [s3_error(500, "InternalError")]
    proxy.intercept = lambda method, _: failures.pop() if method == "HEAD" and failures else None
    assert (len(read(f"{bucket}/raw").rows), failures) == (5, [])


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


@pytest.mark.slow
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


def refusing_quoted_tags(headers):
    return s3_error(412, "PreconditionFailed") if '"' in headers.get("If-Match", "") else None


def test_a_store_that_matches_only_bare_etags_publishes_each_version(bucket, proxy, build):
    proxy.screen = refusing_quoted_tags
    versions = [build(chats(n), BYTES, template="plain", out=bucket, read=False).version for n in (5, 6)]
    assert json.loads(Store(bucket).read("latest.json"))["version"] == versions[1] != versions[0]


def test_racing_writers_lose_no_update_on_a_store_that_matches_only_bare_etags(bucket, proxy):
    proxy.screen = refusing_quoted_tags
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: Store(bucket).update("a", lambda old: (old or b"") + bytes([n])), range(8)))
    assert sorted(Store(bucket).read("a")) == list(range(8))


def test_a_writer_that_is_overtaken_again_and_again_still_writes(bucket, pauses):
    store, others = Store(bucket), [b"%d" % n for n in range(12)]

    def overtaken(old):
        if others:
            store.write("a", others.pop())
        return (old or b"") + b" and mine"

    store.update("a", overtaken)
    assert (store.read("a"), pauses) == (b"0 and mine", [])


@pytest.mark.slow
@pytest.mark.parametrize("answer", [s3_error(412, "PreconditionFailed"), s3_error(409, "ConditionalRequestConflict")])
@pytest.mark.parametrize("before", [None, b"old"])
def test_a_store_that_refuses_every_condition_stops_after_a_few_tries(bucket, proxy, pauses, answer, before):
    if before:
        Store(bucket).write("a", before)
    proxy.screen = lambda headers: answer if "If-Match" in headers or "If-None-Match" in headers else None
    with pytest.raises(SftError, match="refuses each conditional write") as caught:
        Store(bucket).update("a", lambda _: b"new")
    assert not isinstance(caught.value, TransientError)
    assert (Store(bucket).read_if_present("a"), len(pauses)) == (before, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "config", "has_checksums"),
    [
        ({"AWS_ENDPOINT_URL": "{url}"}, "", False),
        ({"AWS_ENDPOINT_URL_S3": "{url}"}, "", False),
        ({}, "endpoint_url={url}", False),
        ({}, "services=own\n[services own]\ns3=\n  endpoint_url={url}", False),
        ({"AWS_ENDPOINT_URL": "{url}", "AWS_REQUEST_CHECKSUM_CALCULATION": "when_supported"}, "", True),
        ({"AWS_ENDPOINT_URL": "{url}"}, "request_checksum_calculation=when_supported", True),
    ],
)
def test_a_custom_endpoint_gets_checksums_only_if_the_user_asks(
    bucket, proxy, monkeypatch, tmp_path, variables, config, has_checksums
):
    url, sent = os.environ["AWS_ENDPOINT_URL"], []
    (tmp_path / "config").write_text(f"[default]\n{config.format(url=url)}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(url=url))
    assert remote.locate(bucket)[0].s3.meta.endpoint_url == url
    proxy.screen = sent.extend
    Store(bucket).update("a", lambda _: b"data")
    assert Store(bucket).read("a") == b"data"
    assert any("checksum" in name.lower() for name in sent) == has_checksums


def test_a_client_for_aws_itself_keeps_its_checksums(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    client = remote.locate("s3://bucket")[0]  # Making it sends no request.
    assert client.s3.meta.config.request_checksum_calculation == "when_supported"


KMS_KEY = "arn:aws:kms:us-east-1:111122223333:key/1234abcd"
DENIED = f"User: arn:aws:sts::111122223333:assumed-role/{'long-name-' * 30} is not authorized to perform:"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "code", "message", "remedy"),
    [
        ("PUT", "AccessDenied", f"{DENIED} kms:GenerateDataKey on resource: {KMS_KEY} because", f"Key on {KMS_KEY}"),
        ("GET HEAD", "AccessDenied", f"{DENIED} kms:Decrypt on the resource associated with", "need kms:Decrypt."),
        ("PUT", "KMS.AccessDeniedException", "Denied", "need kms:GenerateDataKey and kms:Decrypt"),
        ("GET", "AccessDenied", "The ciphertext refers to a customer master key that", "need kms:Decrypt on the KMS"),
        ("GET", "KMS.DisabledException", f"{KMS_KEY} is disabled.", "is enabled"),
        ("PUT", "AccessDenied", "Access Denied", "need s3:PutObject."),
    ],
)
def test_a_denial_names_the_permission_that_was_denied(bucket, proxy, read, methods, code, message, remedy):
    Store(bucket).write("a.jsonl", LINES)
    answer = s3_error(403, code, message)
    proxy.intercept = lambda method, path: answer if method in methods and "list-type" not in path else None
    with pytest.raises(SftError, match=re.escape(remedy)):
        Store(bucket).update("a.jsonl", lambda _: b"data")
    with pytest.raises(SftError, match=re.escape(remedy)):
        read(f"{bucket}/a.jsonl", out=f"{bucket}/out")


def test_the_hub_is_waited_for_and_a_private_dataset_names_the_token(read, monkeypatch, pauses):
    busy = 429, {"RateLimit": '"api";r=0;t=55'}, b""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with serving(answering([busy] * 10 + [(401, {"X-Error-Code": "RepoNotFound"}, b"")])) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(SftError, match=r"is private.*HF_TOKEN"):
            read("hf://datasets/org/secret")
    assert min(pauses) >= 55
