"""The fuser beside its floor: one process that imports the dependencies and copies the model's files.

python -m tests.benchmarks.floor DIRECTORY
"""

import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.measure import SCOPEFUSE, Cost, header, once, python, row
from tests.benchmarks.pretrained import export

MODELS = ("bert", "gpt2", "smollm2")
ROUND_COUNT = 15
# Only what `fuse` imports counts, so onnx and rich do not.
FLOOR = """
import os, shutil, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import click, google.protobuf.descriptor_pb2, importlib.metadata, numpy, pluggy
from pydantic import BaseModel, Field
for source in sys.argv[2:]:
    shutil.copy(source, sys.argv[1])
"""
API = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import scopefuse
scopefuse.fuse(sys.argv[1], destination=sys.argv[2]).save(sys.argv[2])
"""


def measure_in_turn(commands, workspace):
    """Return each command's median cost. They take turns, so that a slow period affects all."""
    runs = {name: [] for name in commands}
    for _ in range(ROUND_COUNT):
        for name, command in commands.items():
            for path in workspace.iterdir():
                path.unlink()
            runs[name].append(once(*command))
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in runs.values()]


def main(directory):
    header("model", "floor", "`scopefuse fuse`", "ratio", "from Python", "ratio")
    for name in MODELS:
        source = export(name, directory)
        with TemporaryDirectory(dir=directory) as workspace:
            output = Path(workspace, "out.onnx")
            commands = {
                "floor": python(FLOOR, workspace, *source.parent.glob(f"{source.name}*")),
                "command": (SCOPEFUSE, "fuse", source, "-o", output),
                "function": python(API, source, output),
            }
            floor, *others = measure_in_turn(commands, Path(workspace))
            row(name, floor, *(cell for cost in others for cell in (cost, f"{cost.seconds / floor.seconds:.2f}")))


if __name__ == "__main__":
    main(sys.argv[1])
