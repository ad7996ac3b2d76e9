"""What `--simplify` does to the node count, the fuser's time and the time to create a session.

python -m tests.benchmarks.simplification DIRECTORY
"""

import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import scopefuse
from tests.benchmarks.measure import header, row
from tests.benchmarks.pretrained import export
from tests.plugins.differential import create_session

ENCODER = Path(__file__).parents[2] / "examples/encoder.onnx"


def measure_best_time(function, repeat_count=3):
    """Return the best CPU time of `function` in seconds, and its last result."""
    times = []
    for _ in range(repeat_count):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def main(paths):
    header("model", "nodes", "fusing (ms)", "creating a session (ms)")
    for name, path in paths.items():
        node_counts, fuse_times, session_times = [], [], []
        for simplify in (False, True):
            seconds, fused = measure_best_time(partial(scopefuse.fuse, path, target="onnxruntime", simplify=simplify))
            node_counts.append(fused.report.nodes_after)
            fuse_times.append(round(seconds * 1e3))
            with TemporaryDirectory() as directory:
                fused.save(output_path := Path(directory, "model.onnx"))
                seconds, _ = measure_best_time(partial(create_session, output_path, optimize=True))
            session_times.append(round(seconds * 1e3))
        row(name, *(f"{before} → {after}" for before, after in (node_counts, fuse_times, session_times)))


if __name__ == "__main__":
    main({"encoder": ENCODER} | {name: export(name, Path(sys.argv[1])) for name in ("bert", "gpt2", "smollm2")})
