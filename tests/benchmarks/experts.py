"""Expert blocks on one CPU thread: each exported form against both lowerings, and the memory that repacking takes.

python -m tests.benchmarks.experts DIRECTORY blocks|memory
"""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

import scopefuse
from tests.benchmarks.measure import SCOPEFUSE, header, once, row
from tests.benchmarks.side_by_side import format_number, measure_milliseconds, open_session
from tests.plugins.experts.mixtures import Mixture

TOKEN_COUNTS = (1, 16, 128)
# The CUDA target gives com.microsoft.MoE at every size, and in float32 the CPU runs it too.
TARGETS = {"sorted tokens": "onnx", "com.microsoft.MoE": "onnxruntime-cuda"}


def compare_blocks(_):
    header("form", "original, ms at 1, 16 and 128 tokens", *TARGETS)
    for form in ("gathered", "dense", "grouped", "loop"):
        model = Mixture(form, hidden_size=512, intermediate_size=1024, expert_count=8).create_case().model
        original, cells = open_session(model.SerializeToString(), 1), []
        # Pairs take turns, since a third session would leave one of them with a colder cache.
        for target in TARGETS.values():
            lowered = open_session(scopefuse.fuse(model, target=target).model.SerializeToString(), 1)
            before, after = np.transpose([measure_pair(original, lowered, count) for count in TOKEN_COUNTS])
            cells.append(", ".join(f"{ratio:.1f}x" for ratio in before / after))
        row(form, ", ".join(map(format_number, before)), *cells)


def measure_pair(original, lowered, token_count):
    feed = {"x": np.random.default_rng(0).standard_normal((1, token_count, 512), np.float32)}
    runs = {session: partial(session.run, None, feed) for session in (original, lowered)}
    np.testing.assert_allclose(runs[lowered]()[0], runs[original]()[0], atol=1e-4)
    return list(measure_milliseconds(runs, time.process_time).values())


def measure_memory(directory):
    header("weights", "layout", *TARGETS)
    for expert_count, is_output_major in ((4, True), (16, True), (16, False)):
        with TemporaryDirectory(dir=directory) as workspace:
            source, output, data = (Path(workspace, name) for name in ("in.onnx", "out.onnx", "in.data"))
            sizes = {"hidden_size": 2048, "intermediate_size": 2048, "expert_count": expert_count}
            model = Mixture(is_output_major=is_output_major, **sizes).create_case().model
            onnx.save(model, source, save_as_external_data=True, location=data.name)
            costs = [once(SCOPEFUSE, "fuse", source, "-o", output, "--target", each) for each in TARGETS.values()]
            layout = "[outputs, inputs]" if is_output_major else "[inputs, outputs]"
            row(f"{data.stat().st_size / 2**20:.0f} MB", layout, *costs)


def main():
    commands = {"blocks": compare_blocks, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("command", choices=commands)
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    commands[args.command](args.directory)


if __name__ == "__main__":
    main()
