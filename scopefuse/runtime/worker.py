"""A child process that runs functions, so that a kernel which aborts or hangs does not take the caller with it.

It is started as a module, since `multiprocessing` would import the user's script again. It stays alive between calls,
because importing a runtime takes seconds, and exits when its stdin is closed.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from scopefuse.errors import ScopefuseError, truncate_message


class RunError(ScopefuseError):
    """The function raised an exception."""


class AbortError(RunError):
    """The process terminated, or exceeded its timeout."""


class Worker:
    def __init__(self) -> None:
        self._resources = ExitStack()
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls()"]
        self._process = self._resources.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment)
        )

    def call(self, function: Callable[[], object], timeout: float | None) -> tuple[object, ScopefuseError | None]:
        assert self._process.stdin and self._process.stdout
        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, self._process.kill)
        log_offset = self._log.seek(0, os.SEEK_END)
        timer.start()
        try:
            pickle.dump(function, self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            status = self._process.wait()
            timer.join(0.1)
            if timer.finished.is_set():
                raise AbortError(f"it exceeded the timeout of {timeout:.0f} s") from None
            self._log.seek(log_offset)
            output = truncate_message(self._log.read().decode(errors="replace"))
            cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            raise AbortError(f"it aborted the process with {cause}{output and ': '}{output}") from None
        finally:
            timer.cancel()
        return result, error

    def run[T](self, function: Callable[[], T]) -> T:
        """Call a picklable function, and raise its exception."""
        result, error = self.call(function, None)
        if error:
            raise error
        return result  # type: ignore[return-value]

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._resources.close()


_lock = threading.Lock()
_workers: dict[int, Worker] = {}
"""By the id of the parent process, since a fork must not share its parent's pipes."""


def call_in_worker[T](function: Callable[[], T], timeout: float | None = None) -> T:
    """Call a picklable function in the worker, which is started if none is running. `timeout` is in seconds."""
    with _lock:
        if (pid := os.getpid()) not in _workers:
            _workers[pid] = Worker()
        try:
            result, error = _workers[pid].call(function, timeout)
        except BaseException:
            stop_worker()
            raise
    if error:
        raise error
    return result  # type: ignore[return-value]


def call_in_process[T](function: Callable[[], T]) -> T:
    """Call a function, and raise its exception as `call_in_worker` would."""
    try:
        return function()
    except ScopefuseError:
        raise
    except Exception as error:
        raise RunError(truncate_message(error)) from error


@atexit.register
def stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.stop()


def serve_calls() -> None:
    """The worker's main loop. What a runtime prints goes to stderr, apart from the replies."""
    with os.fdopen(os.dup(1), "wb") as replies, suppress(EOFError):
        os.dup2(2, 1)
        while function := pickle.load(sys.stdin.buffer):
            try:
                pickle.dump((call_in_process(function), None), replies)
            except ScopefuseError as error:
                pickle.dump((None, error), replies)
            replies.flush()
