"""SIGTERM, between a run and the program around it."""

import signal
import threading

import pytest

from sft_core import cli, progress
from sft_core.errors import DiskFullError, StoppedError
from sft_core.train.stopping import handling_sigterm, on_sigterm


@pytest.fixture
def install():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def test_a_programs_own_handler_runs_once_after_the_run_has_saved(install, tune, tmp_path):
    saved = []

    def own(number, frame):
        saved.append([path.name for path in tmp_path.glob("out/checkpoints/step-*")])

    def signal_twice(event):
        if event.metrics and event.metrics["step"] == 1:
            sigterm()
            sigterm()

    install(own)
    with progress.listening(signal_twice), pytest.raises(StoppedError):
        tune()
    assert [len(checkpoints) for checkpoints in saved] == [1]
    assert signal.getsignal(signal.SIGTERM) is own


def test_a_program_with_no_handler_lives_on(install):
    install(signal.SIG_DFL)
    stop = threading.Event()
    with on_sigterm(stop.set):
        sigterm()
    assert stop.is_set()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_is_held_to_the_outermost_end_but_only_if_there_is_a_run_to_stop(install):
    order = []
    install(lambda *_: order.append("own"))
    with handling_sigterm():
        sigterm()
        with on_sigterm(lambda: order.append("stop")):
            sigterm()
        sigterm()
        order.append("written")
    assert order == ["own", "stop", "written", "own"]


def test_a_run_in_another_thread_leaves_the_handler_alone():
    before, seen = signal.getsignal(signal.SIGTERM), []

    def run():
        with on_sigterm(print):
            seen.append(signal.getsignal(signal.SIGTERM))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert seen == [before]


@pytest.mark.parametrize(
    ("outcome", "status", "message"),
    [
        (StoppedError("Stopped after step 3."), 143, "Stopped after step 3."),
        (None, 143, "Stopped after the last step."),
        (DiskFullError("No room to save."), 2, "error: No room to save."),
    ],
)
def test_the_command_says_how_a_run_ended_after_sigterm(install, monkeypatch, capsys, outcome, status, message):
    def command(prog_name):
        with on_sigterm(lambda: None):
            sigterm()
            if outcome:
                raise outcome

    install(signal.default_int_handler)
    monkeypatch.setattr(cli, "_make_app", lambda names: command)
    with pytest.raises(SystemExit) as ending:
        cli.run()
    assert ending.value.code == status
    assert capsys.readouterr().err.startswith(message)
