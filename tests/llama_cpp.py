"""llama.cpp's converters and server, as .ci/install-llama-cpp leaves them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import answers, free_port, running, wait_for
from tests.support import ROOT

HOME = ROOT / ".cache" / "llama.cpp"
PROGRAMS, CONVERTERS = HOME / "bin", HOME / "converters"
TRANSFORMERS_4 = {"PYTHONPATH": str(HOME / "transformers-4")}
"""The environment in which Python imports transformers 4.57, which the converters pin."""


def require():
    if not (HOME / "installed").exists():
        assert not os.environ.get("CI"), "CI needs llama.cpp"
        pytest.skip("needs llama.cpp, which .ci/install-llama-cpp installs")


def python_with_transformers_4(*arguments):
    """Gives what it prints."""
    require()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | TRANSFORMERS_4)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@contextlib.contextmanager
def llama_server(gguf, *flags):
    """Gives the endpoint, which ends in /v1. The log goes beside the model."""
    require()
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", Path(gguf).with_suffix(f".{port}.log")
    command = [PROGRAMS / "llama-server", "--model", gguf, "--host", "127.0.0.1", "--port", port]
    command += ["--jinja", "--offline", "--no-warmup", "--threads", 1, *flags]
    with running(command, log) as server:
        wait_for(lambda: server.poll() is not None or answers(f"{url}/health"), "llama-server")
        assert server.poll() is None, log.read_text(errors="replace")[-3000:]
        yield f"{url}/v1"
