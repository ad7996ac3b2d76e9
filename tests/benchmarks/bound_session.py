"""Sessions of language models whose inputs and outputs stay on the device."""

import json
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


@dataclass(frozen=True)
class Workload:
    batch_size: int
    token_count: int
    past_length: int = 0
    padding: str | None = None

    def __str__(self):
        return f"{self.past_length} cached" if self.past_length else f"{self.batch_size}x{self.token_count}"

    def create_mask(self):
        total_length = self.past_length + self.token_count
        lengths = total_length - 3 * np.arange(self.batch_size)[:, None] * bool(self.padding)
        mask = (np.arange(total_length) < lengths).astype(np.int64)
        return mask[:, ::-1] if self.padding == "left" else mask

    def create_input(self, name, shape, capacity=None):
        """Equal names give equal values. A cache is padded to `capacity`."""
        random = np.random.default_rng(list(name.encode()))
        if name == "attention_mask":
            return self.create_mask()
        if name == "position_ids":
            return (self.create_mask().cumsum(1) - 1).clip(0)[:, self.past_length :]
        if name == "input_ids":
            return random.integers(1000, 20000, (self.batch_size, self.token_count))
        cache = np.zeros((self.batch_size, shape[1], capacity or self.past_length, shape[3]), np.float16)
        cache[:, :, : self.past_length] = random.standard_normal(cache[:, :, : self.past_length].shape, np.float32)
        return cache


def compute_error(actual, expected, workload):
    """Return the relative L2 error at the tokens that are not padding, or infinity if there is no finite result."""
    if actual is None:
        return math.inf
    is_token = workload.create_mask()[:, workload.past_length :] == 1
    actual, expected = (output[is_token].astype(np.float32) for output in (actual, expected))
    return float(np.nan_to_num(np.linalg.norm(actual - expected) / np.linalg.norm(expected), nan=math.inf))


class BoundRun:
    def __init__(self, session, binding):
        self._session, self._binding = session, binding

    def __call__(self):
        self._session.run_with_iobinding(self._binding)

    def read_output(self):
        return self._binding.get_outputs()[0].numpy()

    def profile_kernels(self, run_count=3):
        """Return the number of GPU kernels of one run, their total time, and those that take the most."""
        from torch import profiler

        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(run_count):
                self()
        microseconds = Counter()
        events = [event for event in profile.events() if event.device_type.name == "CUDA"]
        for event in events:
            name = re.split(r"[<(]", event.name.replace("(anonymous namespace)", ""))[0].split("::")[-1]
            microseconds["gemm" if name.startswith("nvjet") else name[:40]] += event.device_time / run_count
        longest = ", ".join(f"{name} {value:.0f}" for name, value in microseconds.most_common(7))
        return f"{len(events) // run_count} kernels, {microseconds.total():.0f} us: {longest}"


class BoundSession:
    def __init__(self, model, device, workload):
        """Runs `workload` once, to record on which provider each node runs."""
        if device == "cuda":
            ort.preload_dlls()
        options = ort.SessionOptions()
        options.log_severity_level, options.enable_profiling, options.intra_op_num_threads = 4, True, 1
        with TemporaryDirectory() as directory:
            options.profile_file_prefix = str(Path(directory, "profile"))
            self._device = device
            self._session = ort.InferenceSession(model, options, [PROVIDERS[device]], enable_fallback=False)
            assert self._session.get_providers()[0] == PROVIDERS[device], f"{PROVIDERS[device]} is not available"
            self.bind(workload)
            self.placement = _describe_placement(json.loads(Path(self._session.end_profiling()).read_text()))

    def bind(self, workload, capacity=None, *, warm_up=True):
        """With a `capacity`, past and present are one buffer of that length."""
        binding, values = self._session.io_binding(), {}
        for spec in self._session.get_inputs():
            array = np.ascontiguousarray(workload.create_input(spec.name, spec.shape, capacity))
            values[spec.name] = ort.OrtValue.ortvalue_from_numpy(array, self._device)
            binding.bind_ortvalue_input(spec.name, values[spec.name])
        for spec in self._session.get_outputs():
            if capacity and spec.name.startswith("present"):
                binding.bind_ortvalue_output(spec.name, values[spec.name.replace("present", "past_key_values")])
            else:
                binding.bind_output(spec.name, self._device)
        run = BoundRun(self._session, binding)
        run.inputs = values  # A value on the CPU does not own its array.
        if warm_up:
            run()
        return run


def _describe_placement(events):
    """The CPU computes sizes by design. A node that it runs on floats has no CUDA kernel."""
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    on_cpu = [node for node in nodes if node["provider"] == PROVIDERS["cpu"]]
    on_floats = Counter(node["op_name"] for node in on_cpu if "float" in str(node["output_type_shape"]))
    copies = Counter(node["op_name"] for node in nodes if node["op_name"].startswith("Memcpy"))
    return f"{len(nodes)} nodes, {len(on_cpu)} on the CPU, of which on floats {dict(on_floats)}; copies {dict(copies)}"
