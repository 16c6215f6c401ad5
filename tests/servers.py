"""Real servers on loopback, for the tests and the benchmarks."""

import contextlib
import http.client
import http.server
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

BIN = Path(sys.executable).parent
KEY, SECRET = "dummy-key", "dummy-secret-value"
QUIET = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # Until a server is up, nothing can reach the real S3.
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what, seconds=180, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


@contextlib.contextmanager
def running(command, log, env=None, cwd=None):
    """A process in a group of its own, which is ended with all that it started."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def s3_server(folder, key=KEY):
    """MinIO where it is on PATH, else moto. Gives the endpoint."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    if shutil.which("minio"):
        command = ["minio", "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
        health = f"{url}/minio/health/cluster"
    else:
        command, health = [BIN / "moto_server", "-H", "127.0.0.1", "-p", port], url
    env = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    with running(command, folder / "s3.log", env):
        wait_for(lambda: answers(health), "the S3 server")
        yield url


@contextlib.contextmanager
def prefect_server(folder, port=None):
    """Gives the API's URL."""
    port = port or free_port()
    env = {"PREFECT_HOME": str(folder), "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2"}
    command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui", "--analytics-off"]
    with running(command, folder / "server.log", env):
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/api/health"), "the Prefect server")
        yield f"http://127.0.0.1:{port}/api"


@contextlib.contextmanager
def dask_cluster(folder, names, restarts=False):
    """Gives the address, and a worker for each name, in a folder of its own. With `restarts`, one that dies is back."""
    address = f"tcp://127.0.0.1:{free_port()}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    options = [*local, "--nthreads", 1, "--nanny" if restarts else "--no-nanny"]
    # A fork server that has the imports brings a worker back at once.
    env = {"DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": "forkserver", "POLARS_MAX_THREADS": "1"}
    with contextlib.ExitStack() as stack:

        def start(name, *command):
            (folder / name).mkdir()
            return stack.enter_context(running(command, folder / name / "log", env, cwd=folder / name))

        start("scheduler", BIN / "dask", "scheduler", *local, "--port", address.rpartition(":")[2])
        workers = [start(name, BIN / "dask", "worker", address, *options) for name in names]
        wait_for(lambda: (folder / "scheduler/log").read_text().count("Register worker") == len(names), "the workers")
        yield address, workers


@contextlib.contextmanager
def serving(handler):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None  # Clients that hang up are expected.
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def s3_error(status, code, message=None, **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>{message or code}</Message></Error>".encode()


class Proxy:
    """Stands before a server, records what passes, and fails a share of the requests.

    `intercept(method, path)` may give an answer of its own: a status, headers and a body. So may
    `screen(headers)`, which sees the request's headers.
    """

    def __init__(self, endpoint, failure_rate=0.0):
        self.target, self.failure_rate = endpoint.removeprefix("http://").removesuffix("/api"), failure_rate
        self.requests, self.faults, self._random = [], [], random.Random(0)
        self.intercept = lambda method, path: None
        self.screen = lambda headers: None

    def downloaded(self, folder):
        return sum(size for method, path, size in self.requests if method == "GET" and f"/{folder}/" in path)

    def _next_fault(self):
        if self._random.random() < self.failure_rate:
            self.faults.append(("500", "SlowDown", "cut")[len(self.faults) % 3])
            return self.faults[-1]
        return None

    def _forward(self, request, body):
        with contextlib.closing(http.client.HTTPConnection(self.target)) as upstream:
            sent = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
            upstream.request(request.command, request.path, body, sent)
            response = upstream.getresponse()
            data = response.read()
        self.requests.append((request.command, request.path, len(data)))
        dropped = ("transfer-encoding", "connection")
        return (
            response.status,
            {n.lower(): value for n, value in response.getheaders() if n.lower() not in dropped},
            data,
        )

    def serve(self):
        proxy = self
        errors = {"500": s3_error(500, "InternalError"), "SlowDown": s3_error(503, "SlowDown")}

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def relay(self):
                body, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), proxy._next_fault()
                own = proxy.intercept(self.command, self.path) or proxy.screen(self.headers) or errors.get(fault)
                status, headers, data = own or proxy._forward(self, body)
                headers = {"content-length": len(data)} | headers
                if fault == "cut":  # The server has done the work, and the client never learns of it.
                    self.close_connection = True
                    if not data:
                        return
                    data = data[: len(data) // 2]
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

            do_GET = do_PUT = do_POST = do_PATCH = do_HEAD = do_DELETE = relay

            def log_message(self, *_):
                pass

        return serving(Handler)
