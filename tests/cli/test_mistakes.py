"""Each common mistake gives one message with its remedy, exit status 2, and publishes nothing."""

import shutil

import pytest

from tests.support import chats, sft, tiny_model, tokenizer_path, write_jsonl


@pytest.fixture
def fails(tmp_path, monkeypatch):
    """Run in a folder with a good input."""
    monkeypatch.chdir(tmp_path)
    write_jsonl("good.jsonl", chats(5))

    def run(*arguments):
        done = sft(*arguments, status=2)
        assert (done.stdout, done.stderr.count("error: ")) == ("", 1)
        assert not list(tmp_path.rglob("latest.json"))
        return done.stderr

    return run


def prepare(*arguments, source="good.jsonl"):
    return "prepare", source, "--out", "out", "--tokenizer", tokenizer_path("smol"), "--direct", *arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing.jsonl"], ["No file matches missing.jsonl", "Check the path"]),
        (["empty.jsonl"], ["empty.jsonl is empty", "export the data again"]),
        (["--tokenizer", "./nowhere/model"], ["Cannot load the tokenizer", "Hugging Face Hub"]),
        (["--template", "chatmll"], ['no template "chatmll"', "chatml,"]),
        (["--template", "gone.jinja"], ["gone.jinja", "Name a Jinja file"]),
        (["--recipe", "typo.yaml"], ['typo.yaml: unknown field "max_lenght"', 'Did you mean "max_length"']),
        (["--recipe", "broken.yaml"], ["broken.yaml:2", "indentation"]),
        (["--max-length", 8], ["good.jsonl:1", "Raise --max-length"]),
        (["--val-fraction", 2], ["val_fraction", "less than or equal to 1"]),
        (["--column", "prompt"], ["--column prompt=Question"]),
        (["--out", "gs://bucket/data"], ["gs://", "s3://"]),
        (["--out", "good.jsonl"], ["good.jsonl", "Check the path"]),
    ],
)
def test_prepare_explains(fails, tmp_path, arguments, expected):
    for name, text in {"empty.jsonl": "", "typo.yaml": "max_lenght: 9", "broken.yaml": "a: b\n c: d"}.items():
        (tmp_path / name).write_text(text)
    message = fails(*prepare(*arguments))
    assert [part for part in expected if part not in message] == []


def test_no_chat_template_lists_the_choices(fails):
    assert "Set --template to a .jinja file, or one of: alpaca" in fails(
        *prepare("--tokenizer", tokenizer_path("gpt2"))
    )


@pytest.mark.slow
def test_a_wrong_bucket_or_endpoint_is_named(fails, bucket, monkeypatch):
    assert "Create it" in fails(*prepare("--out", "s3://no-such-bucket/data"))
    assert "no-such-bucket" in fails(*prepare(source="s3://no-such-bucket/a.jsonl"))
    assert "build one with `sft prepare`" in fails("inspect", f"{bucket}/nothing")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert "AWS_ENDPOINT_URL" in fails(*prepare("--out", bucket))


def test_missing_credentials_are_named_and_secrets_are_never_shown(fails, bucket, monkeypatch, tmp_path):
    for arguments in (prepare("--out", "s3://key:hunter2@bucket/data"), ("files", "s3://key:hunter2@bucket/data")):
        assert "hunter2" not in fails(*arguments)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    assert "AWS_ACCESS_KEY_ID" in fails(*prepare("--out", bucket))


def test_wrong_credentials_are_named(fails, bucket, monkeypatch):
    if not shutil.which("minio"):
        pytest.skip("moto accepts any credentials")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    for arguments in (prepare("--out", bucket), prepare(source=f"{bucket}/a.jsonl")):
        message = fails(*arguments)
        assert "AWS_SECRET_ACCESS_KEY" in message
        assert "hunter2" not in message


def test_the_wrong_model_or_version_is_named(fails, build, tmp_path):
    built, other = build(chats(9)), tiny_model(tmp_path / "other", "gpt2")
    assert "run `sft prepare` again with --tokenizer" in fails(
        "train", built.url, "--model", other, "--out", "m", "--direct"
    )
    assert built.summary.version in fails("files", built.url, "--version", built.summary.version[:3])
