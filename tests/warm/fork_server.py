"""Spares the processes that tests start the seconds of importing torch and transformers.

A server imports those libraries once, and none of our code. A process that `sitecustomize` picks asks it for a fork,
which takes over that process's arguments, folder, environment and streams. The process stays as a stand-in: it passes
signals on and ends as the fork ends, and the fork is killed if the stand-in is.

With SFT_TEST_FORK_SERVERS set to nothing, every process starts as a user's does.
"""

import contextlib
import fcntl
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
import threading
import zlib
from multiprocessing.connection import Connection

LIBRARIES = (
    "accelerate",
    "matplotlib.figure",
    "peft",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
READ_ON_IMPORT = ("HF_", "MPL", "OMP_", "PYTHON", "TORCH_LOGS", "TRANSFORMERS_", "XDG_")


def run_in_fork(module, arguments, first_path):
    """Does what `python -m module arguments` does, and never returns."""
    with _connect() as link:
        socket.send_fds(link, [b"."], [0, 1, 2])
        server = Connection(link.detach())
    server.send((module, arguments, first_path, os.getcwd(), dict(os.environ)))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: server.send(number))
    status = server.recv()
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _connect():
    """To the server for this environment, which the first to need it starts."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith(READ_ON_IMPORT))
    rank = os.environ.get("LOCAL_RANK", "0")  # Forks of one server order their sets alike, which real ranks do not.
    path = f"{os.environ['SFT_TEST_FORK_SERVERS']}/{zlib.crc32(ascii(settings).encode())}-{rank}"
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(path):
            _start_server(path)
    link = socket.socket(socket.AF_UNIX)
    link.connect(path)
    return link


def _start_server(path):
    import subprocess

    with socket.create_server(path, family=socket.AF_UNIX) as listener, open(f"{path}.log", "w") as log:
        # The shell leaves it behind, so that it is not taken for a child of the stand-in.
        command = ["sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh", sys.executable, "-P", __file__, path]
        subprocess.run(command, stdin=listener, stdout=log, stderr=log, cwd="/", start_new_session=True, check=True)


def serve(path):
    """Returns only in a fork, with the connection to its stand-in. The server ends when the tests remove `path`."""
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        listener.settimeout(1)
        while os.path.exists(path):
            with contextlib.suppress(TimeoutError):
                link, _ = listener.accept()
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    return link
                link.close()
    os._exit(0)


def supervise(child, stand_in):
    def pass_signals_on():
        with contextlib.suppress(EOFError, OSError):
            while True:
                os.kill(child, stand_in.recv())
        os.kill(child, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        stand_in.send(status)
    os._exit(0)


def main(path):
    link = serve(path)
    _, streams, *_ = socket.recv_fds(link, 1, 3)
    with Connection(link.detach()) as stand_in:
        module, arguments, first_path, folder, environment = stand_in.recv()
        if child := os.fork():
            supervise(child, stand_in)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for number, name in enumerate(("stdin", "stdout", "stderr")):  # The old objects remember the server's files.
        old = getattr(sys, name)
        new = open(number, old.mode, 1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    sys.path.insert(0, first_path)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1])
