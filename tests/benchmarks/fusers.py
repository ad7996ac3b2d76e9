"""scopefuse beside the other ONNX fusers, on pretrained models: time, memory, recall and correctness.

python -m tests.benchmarks.fusers DIRECTORY
"""

import operator
import statistics
import sys
from collections import Counter
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from tests.benchmarks.measure import SCOPEFUSE, cost, header, python, row
from tests.benchmarks.pretrained import export
from tests.zoo.libraries import ort

# What the optimizer must be told, and the layers that are not yet one op.
MODELS = {
    "bert": (("bert", 12, 768), {"norm": 25, "activation": 12, "attention": 12}),
    "gpt2": (("gpt2", 12, 768), {"activation": 12, "attention": 12}),
    "smollm2": (("gpt2", 9, 576), {"norm": 61, "activation": 30, "attention": 30, "rope": 60}),
}
KINDS = {
    "Normalization": "norm",
    "Gelu": "activation",
    "Swish": "activation",
    "Attention": "attention",
    "Rotary": "rope",
}

OPTIMIZER = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
source, out, kind, heads, width = sys.argv[1:]
optimize_model(source, kind, int(heads), int(width), opt_level=0).save_model_to_file(out, "smollm2" in source)
"""
ONNXSCRIPT = """
import sys, onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
source, out = sys.argv[1:3]
model, _ = optimize_for_ort(onnx_ir.load(source))
onnx_ir.save(model, out, external_data="out.data" if "smollm2" in source else None)
"""
SESSION = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = sys.argv[2]
if "smollm2" in sys.argv[1]:
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "out.data")
ort.InferenceSession(sys.argv[1], options)
"""
API = "import sys, scopefuse; scopefuse.fuse(sys.argv[1], target='onnxruntime').save(sys.argv[2])"


def commands(source, out, hints):
    return {
        "scopefuse --target onnxruntime": (SCOPEFUSE, "fuse", source, "-o", out, "--target", "onnxruntime"),
        "the same from Python": python(API, source, out),
        "scopefuse": (SCOPEFUSE, "fuse", source, "-o", out),
        "onnxruntime.transformers": python(OPTIMIZER, source, out, *hints),
        "onnxscript": python(ONNXSCRIPT, source, out),
        "onnxruntime's C++ optimiser": python(SESSION, source, out),
    }


def count_layers(graph):
    """A layer that has a kernel in both branches of an If counts once."""
    counts = Counter()
    for node in graph.node:
        counts.update(kind for word, kind in KINDS.items() if word in node.op_type)
        counts["rope"] += 2 * any(attribute.name == "do_rotary" and attribute.i for attribute in node.attribute)
        branches = (count_layers(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
        counts += reduce(operator.or_, branches, Counter())
    return counts


def recall(path, layers):
    counts = count_layers(onnx.load(path, load_external_data=False).graph)
    return f"{(counts & Counter(layers)).total()}/{sum(layers.values())}"


def error(path, reference):
    """The largest difference from PyTorch, at any position of a right- and a left-padded batch."""
    session, arrays = ort.InferenceSession(path), np.load(reference)
    feeds = [{each.name: arrays[f"in{run}_{k}"] for k, each in enumerate(session.get_inputs())} for run in (0, 1)]
    return max(np.abs(session.run(None, feed)[0] - arrays[f"out{run}_0"]).max() for run, feed in enumerate(feeds))


def clear(directory):
    for path in Path(directory).iterdir():
        path.unlink()


def main(directory):
    header("model", "tool", "whole process", "layers fused", "largest difference from PyTorch")
    seconds = {}
    for name, (hints, layers) in MODELS.items():
        source = export(name, directory)
        with TemporaryDirectory(dir=directory) as workspace:
            out = Path(workspace, "out.onnx")
            for tool, command in commands(source, out, hints).items():
                measurement = cost(*command, repeats=5, before=partial(clear, workspace))
                seconds[name, tool] = measurement.seconds
                row(name, tool, measurement, recall(out, layers), f"{error(out, source.with_name(f'{name}.npz')):.1e}")
    for variant in ("scopefuse --target onnxruntime", "the same from Python", "scopefuse"):
        for peers in (["onnxruntime.transformers", "onnxscript"], ["onnxruntime's C++ optimiser"]):
            ratios = [min(seconds[name, peer] for peer in peers) / seconds[name, variant] for name in MODELS]
            print(f"{variant}: {statistics.geometric_mean(ratios):.1f}x {' or '.join(peers)}")


if __name__ == "__main__":
    main(sys.argv[1])
