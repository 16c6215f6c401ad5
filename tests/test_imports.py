"""What is imported when, and `prepare()` from a script with no guard."""

import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT, chats, tokenizer_path, write_jsonl

HEAVY = "{'prefect', 'torch', 'transformers'}"


def python(code, *arguments, cwd=None):
    done = subprocess.run([sys.executable, *code, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_an_unguarded_script_prepares_once_and_no_process_imports_torch_or_prefect(tmp_path):
    for name in ("torch", "prefect"):  # These shadow the real ones, in the workers too.
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    (tmp_path / "script.py").write_text(
        "import sys\nfrom sft_core import Recipe, prepare\nopen('runs', 'a').write('x')\n"
        "print(prepare(Recipe(sources=[sys.argv[1]], out='out', tokenizer=sys.argv[2], workers=2)).records.kept)"
    )
    assert python(["script.py"], write_jsonl(tmp_path / "a", chats(7)), tokenizer_path("smol"), cwd=tmp_path) == "7"
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--help", "files", "inspect"])
def test_quick_commands_import_nothing_heavy(build, command):
    code = (
        f"import atexit, sys, sft_core.cli as c\natexit.register(lambda: print({HEAVY} & {{*sys.modules}}))\nc.main()"
    )
    assert python(["-c", code], command, build(chats(3)).url) == "set()"


def test_without_torch_the_loader_and_training_say_what_to_install(build):
    code = (
        "import sys\nsys.modules['torch'] = None\nimport sft_core, sft_core.cli\nsys.stderr = sys.stdout\n"
        "try: sft_core.open_dataset(sys.argv[2]).loader()\nexcept sft_core.SftError as error: print(error, end=' ')\n"
        "try: sft_core.cli.main()\nexcept SystemExit: pass"
    )
    assert python(["-c", code], "train", build(chats(3)).url, "--model", "m", "--out", "o").count('".[train]"') == 2


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("sft_core/**/__init__.py")}
    assert found | {"sft_core.flows", "sft_core.tasks"} == set(listed)
