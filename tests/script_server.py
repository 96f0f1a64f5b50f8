"""Runs scripts, each in a process of its own that is forked from one which has imported the large libraries.

That saves a script some seconds. Rollick itself is imported by each script, and Python ends as it usually does.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

LIBRARIES = ("gymnasium", "numba", "torch")
LONGEST_SECONDS = 300


def run_afresh(script, *arguments):
    """Run a script in a new interpreter. Returns its status, and all that it has printed."""
    done = subprocess.run(
        [sys.executable, str(script), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=LONGEST_SECONDS,
    )
    return done.returncode, done.stdout


@contextlib.contextmanager
def script_server():
    """Gives a quicker `run_afresh`. Only on Linux is it safe to fork after those imports."""
    if sys.platform != "linux":
        yield run_afresh
        return

    def run(script, *arguments):
        with tempfile.NamedTemporaryFile("r") as output:
            print(json.dumps([os.getcwd(), output.name, str(script), *arguments]), file=server.stdin, flush=True)
            return int(server.stdout.readline()), output.read()

    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield run


def serve():
    """Fork for each line of the input, and print the child's status. A child returns its request, the parent None."""
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    while line := sys.stdin.readline():
        child = os.fork()
        if child == 0:
            return json.loads(line)
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    return None


def become(folder, output, script, *arguments):
    """Do what `python script arguments` does in a folder."""
    signal.alarm(LONGEST_SECONDS)
    os.chdir(folder)
    with open(os.devnull) as nothing, open(output, "a") as printed:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(printed.fileno(), sys.stdout.fileno())
        os.dup2(printed.fileno(), sys.stderr.fileno())
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).parent))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    exec(compile(Path(script).read_bytes(), script, "exec"), vars(main))


if __name__ == "__main__" and (request := serve()):
    become(*request)
