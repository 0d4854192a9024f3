"""Run h3run or its tests from a fresh clone. The first call installs all that they need into .venv.

python3 run.py generate examples/quickstart.json --model mini    (or any other h3run command)
python3 run.py test                                              (pytest, with any of its arguments)
python3 run.py test -m slow                                      (the slow tests, which the line above leaves out)
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# A file's tests stay in one process, where they share their server, browser and compiled code.
PYTEST = ["pytest", "--numprocesses", "logical", "--maxprocesses", "4", "--dist", "loadfile"]
TESTED_TORCH = "torch==2.13.0"


def succeeds(*arguments: str, quietly: bool = False) -> bool:
    return PYTHON.exists() and subprocess.run([PYTHON, *arguments], capture_output=quietly).returncode == 0


def install() -> None:
    """Again only when the project's needs have changed. A torch that is there already is left as it is."""
    needs, installed = (ROOT / "pyproject.toml").read_bytes(), VENV / "installed-pyproject.toml"
    if installed.exists() and installed.read_bytes() == needs:
        return
    print(f"Installing into {VENV}. The first time, this takes a few minutes.", file=sys.stderr)
    if not succeeds("-m", "pip", "--version", quietly=True):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    torch = [] if succeeds("-m", "pip", "show", "torch", quietly=True) else [TESTED_TORCH]
    if not succeeds("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *torch, "-e", f"{ROOT}[dev]"):
        sys.exit("error: pip could not install h3run. Mend the cause above, and give the same command again.")
    installed.write_bytes(needs)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: h3run needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    install()
    arguments = [*PYTEST, *sys.argv[2:]] if sys.argv[1:2] == ["test"] else ["h3run", *sys.argv[1:]]
    command = [str(PYTHON), "-m", *arguments]
    if os.name == "nt":  # where exec does not wait
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)


if __name__ == "__main__":
    main()
