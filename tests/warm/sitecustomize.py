"""Python runs this as each process of the tests starts. `fork_server` says why."""

import gc
import os
import sys

gc.set_threshold(200_000)  # As the command does: torch, transformers and Prefect make each scan slow.

RANKS = ("sft_core.train.launch", "sft_core.scoring.launch", "tests.train.on_ranks")
COMMANDS = ("train", "score", "eval", "suspects")


def module_that_needs_torch():
    """For a rank, or a command that loads a model: its module, its arguments and the first folder of `sys.path`."""
    match [word for word in sys.orig_argv[1:2] if word != "-u"] + sys.orig_argv[2:]:
        case ["-m", module, *arguments] if module in RANKS:
            return module, arguments, os.getcwd()
        case ["-m", "sft_core", command, *arguments] if command in COMMANDS:
            return "sft_core", [command, *arguments], os.getcwd()
        case [script, command, *arguments] if os.path.basename(script) == "sft" and command in COMMANDS:
            return "sft_core", [command, *arguments], os.path.dirname(script)
    return None


if os.environ.get("SFT_TEST_FORK_SERVERS") and (found := module_that_needs_torch()):
    import fork_server

    try:
        fork_server.run_in_fork(*found)
    except Exception as error:  # Python would go on, and run the command a second time.
        sys.exit(f"The tests' fork server failed: {error!r}. Its log is in {os.environ['SFT_TEST_FORK_SERVERS']}.")
