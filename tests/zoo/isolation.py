"""The runtimes in a worker process, for mutants that crash them, hang them or exhaust their memory."""

import faulthandler
import multiprocessing
import os
import resource
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import onnx

from .libraries import tf
from .runtimes import run

TIMEOUT_SECONDS = 60
MAX_MEMORY_BYTES = 6 << 30


class IsolatedRuntime:
    def __init__(self):
        self._pool = None

    def run(self, content, is_onnx, feed, outputs):
        """Return the arrays of `outputs` for the serialized model `content`, or the exception if the runtime fails."""
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, _limit_memory)
        try:
            return self._pool.submit(_run_in_worker, content, is_onnx, feed, outputs).result()
        except BrokenExecutor as error:
            self.close()
            return error

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _run_in_worker(content, is_onnx, feed, outputs):
    message_type = onnx.ModelProto if is_onnx else tf.GraphDef
    with open(os.devnull, "w") as null_file:  # noqa: PTH123
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=null_file)
        try:
            return run(message_type.FromString(content), feed, outputs)
        except Exception as error:
            return RuntimeError(str(error))  # The runtimes' own exceptions cannot be pickled.
        finally:
            faulthandler.cancel_dump_traceback_later()
