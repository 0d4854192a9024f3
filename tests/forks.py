"""Run Python in a process of its own without importing torch again, which takes five seconds."""

import os
import sys
import tempfile
import traceback
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path

from support import Outcome

H3RUN = "import h3run.__main__"


@contextmanager
def fork_server():
    """Gives `run(code, *arguments)`, which is like `python -c`. Enter it before torch has started any threads."""
    ours, theirs = Pipe()
    if not (server := os.fork()):
        try:
            ours.close()
            _serve(theirs)
        finally:
            os._exit(0)
    theirs.close()

    def run(code, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            streams = [Path(folder, name) for name in ("out", "err")]
            ours.send((code, list(map(str, arguments)), Path.cwd(), dict(os.environ), streams))
            return Outcome(ours.recv(), *(path.read_text(encoding="utf-8") for path in streams))

    try:
        yield run
    finally:
        ours.close()
        os.waitpid(server, 0)


def _serve(requests):
    """Until the pipe closes, which raises EOFError."""
    while request := requests.recv():
        if not (child := os.fork()):
            os._exit(_exit_code_of(*request))
        requests.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _exit_code_of(code, arguments, folder, environment, streams):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["h3run", *arguments]
    with streams[0].open("w", 1, "utf-8") as sys.stdout, streams[1].open("w", 1, "utf-8") as sys.stderr:
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(sys.stderr.fileno(), 2)
        try:
            exec(code, {"__name__": "__main__"})
        except SystemExit as ended:
            return ended.code or 0
        except BaseException:
            traceback.print_exc()
            return 1
    return 0
