"""The command as a process of its own, which can be set up for a short life."""

import gc
import io
import os
import signal
import sys


def run() -> None:
    # Test tensors are tiny, so starting a thread per core for them is all cost.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # pydantic would otherwise read the entry points of every installed distribution a second time.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # The thread that copies weights needs the interpreter's lock only between its system calls, but needs it at once.
    sys.setswitchinterval(2e-4)
    # Nearly every object lives until the exit, so frequent collections find nothing.
    gc.set_threshold(100_000)
    # An exception removes the temporary files, which the default action would leave.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names need not be in the terminal's character set.
        sys.stdout.reconfigure(errors="backslashreplace")
    from scopefuse.cli import main

    try:
        main(prog_name="scopefuse")
    finally:
        # Or the interpreter would take the graph apart on its way out.
        gc.freeze()


if __name__ == "__main__":
    run()
