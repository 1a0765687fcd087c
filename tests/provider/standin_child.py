"""The main program of the child processes that standin.py starts."""

import faulthandler
import importlib
import importlib.metadata
import inspect
import json
import os
import pickle
import signal
import sys
from pathlib import Path

from tests.provider import standin_hooks


def serve():
    """Fork for each request on standard input. Returns its arguments, in the forked process."""
    for line in sys.stdin:
        arguments, environment, folder, outputs, timeout = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream, path in enumerate(outputs, start=1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        signal.alarm(timeout)
        return arguments
    sys.exit()


def main(mode, target, *arguments):
    faulthandler.enable()
    with standin_hooks.installed():
        if mode == "command":
            script = importlib.metadata.entry_points(group="console_scripts")[target]
            sys.argv = [target, *arguments]
            sys.exit(script.load()())
        module, name, positional, keywords = pickle.loads(Path(target).read_bytes())
        function = inspect.unwrap(getattr(importlib.import_module(module), name))
        Path(target).write_bytes(pickle.dumps(function(*positional, **keywords)))


if __name__ == "__main__":
    main(*(serve() if sys.argv[1] == "serve" else sys.argv[1:]))
