"""How fast fused models run in a default onnxruntime session, as the original's time over theirs.

python -m tests.benchmarks.onnx_runtime DIRECTORY
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import scopefuse
from tests.benchmarks.measure import header, row
from tests.benchmarks.pretrained import export
from tests.zoo.libraries import ort

# New and cached tokens.
RUNS = {name: [(16, 0), (512, 0)] for name in ("bert", "gpt2", "smollm2")} | {"smollm2_past": [(1, 2048)]}
TARGETS = ("onnx", "onnxruntime")


def feed(session, new, past):
    rng = np.random.default_rng(0)
    arrays = {
        "input_ids": rng.integers(1000, 20000, (1, new)),
        "attention_mask": np.ones((1, past + new), np.int64),
        "position_ids": np.arange(past, past + new)[None],
    }
    for each in session.get_inputs():
        if each.name not in arrays:
            arrays[each.name] = rng.normal(size=(1, each.shape[1], past, each.shape[3])).astype(np.float32)
    return {each.name: arrays[each.name] for each in session.get_inputs()}


def open_session(path):
    options = ort.SessionOptions()
    # The sessions alternate, and an idle one must not spin on a core.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options)


def fastest(sessions, arrays, rounds):
    times = np.zeros((rounds, len(sessions)))
    for round_index, index in np.ndindex(times.shape):
        start = time.perf_counter()
        sessions[index].run(None, arrays)
        times[round_index, index] = time.perf_counter() - start
    return times.min(axis=0)


def main(directory):
    header("model", "new tokens", "cached", "original", "original again", *TARGETS)
    for name, runs in RUNS.items():
        source = export(name, directory)
        with TemporaryDirectory(dir=directory) as workspace:
            for target in TARGETS:
                scopefuse.fuse(source, target=target).save(Path(workspace, f"{target}.onnx"))
            sessions = [*map(open_session, (source, source, *(Path(workspace, f"{t}.onnx") for t in TARGETS)))]
            for new, past in runs:
                first, *others = fastest(sessions, feed(sessions[0], new, past), 8 if new > 100 else 40)
                row(name, new, past, f"{first * 1000:.0f} ms", *(f"{first / other:.2f}x" for other in others))


if __name__ == "__main__":
    main(sys.argv[1])
