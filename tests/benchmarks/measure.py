"""Whole-process time and memory, and tables of them."""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

os.environ.update(ORT_DISABLE_TELEMETRY="1", TF_CPP_MIN_LOG_LEVEL="3")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SCOPEFUSE = Path(sys.executable).with_name("scopefuse")
# A child's peak starts at that of the process which forks it, so a small one does the forking.
_WATCHER = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def once(*command):
    os.sync()  # The last run's writing must not slow this one.
    done = subprocess.run([sys.executable, "-S", "-c", _WATCHER, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed: {done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()))


def cost(*command, repeats=3, before=lambda: None):
    """The median of several runs."""
    runs = [before() or once(*command) for _ in range(repeats)]
    return Cost(*map(statistics.median, zip(*runs, strict=True)))


def python(code, *arguments):
    return sys.executable, "-c", code, *arguments


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
