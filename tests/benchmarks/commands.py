"""Every command and its Python form, on a small and a large model of each format, and Grappler beside them.

python -m tests.benchmarks.commands DIRECTORY
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.measure import SCOPEFUSE, cost, header, python, row
from tests.benchmarks.pretrained import export
from tests.zoo.libraries import Lazy, freezing, keras

tf = Lazy("tensorflow")

GRAPPLER = """
import os, sys
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # Its LayerNorm and Gelu fusions need this.
import tensorflow.compat.v1 as tf
from tensorflow.python.grappler import tf_optimizer
meta, config = tf.MetaGraphDef(), tf.ConfigProto()
meta.graph_def.ParseFromString(open(sys.argv[1], "rb").read())
meta.collection_def["train_op"].node_list.value.append("Identity")
for node in meta.graph_def.node:
    node.device = "/device:CPU:0"
config.graph_options.rewrite_options.optimizers.append("remap")
open(sys.argv[2], "wb").write(tf_optimizer.OptimizeGraph(config, meta).SerializeToString())
"""


def encoder(layers, width):
    x = first = keras.Input((None, width))
    for _ in range(layers):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(width // 64, 64)(x, x))
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(width)(keras.layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(first, x)


def tensorflow_models(directory, size, layers, width):
    model = encoder(layers, width)
    traced = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec((None, None, width)))
    frozen = freezing.convert_variables_to_constants_v2(traced).graph.as_graph_def()
    (graph := directory / f"{size}.pb").write_bytes(frozen.SerializeToString())
    model.export(saved := directory / size, verbose=False)
    return {f"GraphDef, {size}": graph, f"SavedModel, {size}": saved}


def costs(model, workspace):
    out, rules = workspace / f"out{model.suffix}", workspace / "rules.json"
    glob = "*/layer_normalization*" if model.suffix != ".onnx" else "*[nN]orm"
    rules.write_bytes(subprocess.run([SCOPEFUSE, "rule", model, glob], capture_output=True, check=True).stdout)
    fuse, api = (SCOPEFUSE, "fuse", model, "-o", out), "import sys, scopefuse; scopefuse."
    commands = {
        "fuse": fuse,
        "fuse()": python(api + "fuse(sys.argv[1]).save(sys.argv[2])", model, out),
        "with JSON": (*fuse, "--report", workspace / "report.json"),
        "with HTML": (*fuse, "--report", workspace / "report.html"),
        "with rules": (*fuse, "--rules", rules),
        "tree": (SCOPEFUSE, "tree", model),
        "scope_tree()": python(api + "scope_tree(sys.argv[1])", model),
        "explain": (SCOPEFUSE, "explain", model),
        "explain()": python(api + "explain(sys.argv[1])", model),
        "Grappler": python(GRAPPLER, model, out) if model.suffix == ".pb" else None,
    }
    clear = partial(subprocess.call, ["rm", "-rf", out, f"{out}.data"])
    return {name: command and f"{cost(*command, before=clear).seconds:.2f}" for name, command in commands.items()}


def main(directory):
    with TemporaryDirectory(dir=directory) as name:
        workspace = Path(name)
        models = {"ONNX, small": Path("examples/encoder.onnx"), "ONNX, large": export("smollm2_past", directory)}
        models |= tensorflow_models(workspace, "small", 2, 64) | tensorflow_models(workspace, "large", 12, 768)
        found = {name: costs(model, workspace) for name, model in models.items()}
    header("seconds", *found)
    for command in found["ONNX, small"]:
        row(command, *(each[command] or "" for each in found.values()))
    for command in ("passes", "--help"):
        print(f"scopefuse {command}: {cost(SCOPEFUSE, command)}")


if __name__ == "__main__":
    main(sys.argv[1])
