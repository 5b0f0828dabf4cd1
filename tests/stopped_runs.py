"""Runs one command again and again, and signals it in the middle of a later write each time.

Usage: stopped_runs.py SIGNAL COMMAND...  Prints the exit statuses. Attempts are forks, to import torch only once.
"""

import os
import signal
import sys
from fnmatch import fnmatch
from pathlib import Path

import torch._dynamo  # noqa: F401 - torch.optim imports it, slowly

import metamodel.commands  # noqa: F401
from metamodel import cli
from metamodel.train import rounds

# (file, which write of it). At a second write, the stage has a checkpoint to go on from.
STOPS = [
    ("config.toml", 1),
    ("unfinished-behaviour*", 2),
    ("behaviour.safetensors", 1),
    ("unfinished-oracle*", 2),
    ("structure.safetensors", 1),
    ("unfinished/model.safetensors", 2),
    ("policy.safetensors", 3),
    ("imagination.safetensors", 3),
    ("validation-*", 1),
    ("model.safetensors", 1),
    ("evaluation-*", 2),
    ("results.json", 1),
]


def attempt(words, number, pattern, count):
    replace = Path.replace

    def replace_or_stop(partial, path):
        nonlocal count
        count -= fnmatch(str(path), f"*/{pattern}")
        if count == 0:
            os.truncate(partial, partial.stat().st_size // 2)
            signal.raise_signal(number)
        return replace(partial, path)

    Path.replace = replace_or_stop
    rounds.SAVE_INTERVAL = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits "ignore"
    try:
        cli.main(words)
    except SystemExit as stop:
        os._exit(stop.code if isinstance(stop.code, int) else 1)
    os._exit(0)


if __name__ == "__main__":
    for pattern, count in STOPS:
        if (child := os.fork()) == 0:
            attempt(sys.argv[2:], signal.Signals[sys.argv[1]], pattern, count)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
