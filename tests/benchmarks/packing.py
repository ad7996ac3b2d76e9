"""Peak memory of a lowering that packs every query, key and value weight of BERT-base. This file is also the plugin.

python -m tests.benchmarks.packing DIRECTORY
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from scopefuse import Weight, formula, hookimpl, lowering


@formula("Projections", around={"matmul"})
def projections(x, query: Weight, key: Weight, value: Weight):
    return x @ query, x @ key, x @ value


@lowering("Projections", "onnx")
def emit_packed_projections(b, x, *weights):
    packed = b.op("MatMul", x, b.fold(np.concatenate, list(weights), axis=1))
    return b.node("Split", packed, [weight.shape[1] for weight in weights], axis=-1, outputs=3, since=13).outputs


@hookimpl
def scopefuse_passes():
    return [projections]


@hookimpl
def scopefuse_lowerings():
    return [emit_packed_projections]


def main(directory):
    import onnx

    from tests.benchmarks.measure import SCOPEFUSE, header, once, row
    from tests.benchmarks.pretrained import export

    header("weights", "whole process", "layers packed", "size of the output without external data")
    source = export("bert", directory)
    with TemporaryDirectory(dir=directory) as workspace:
        external, output, report = (Path(workspace, name) for name in ("in.onnx", "out.onnx", "report.json"))
        onnx.save(onnx.load(source), external, save_as_external_data=True)
        for name, path in (("inline", source), ("external", external)):
            measurement = once(SCOPEFUSE, "fuse", path, "-o", output, "--plugin", __file__, "--report", report)
            fusions = json.loads(report.read_text())["fusions"]
            count = sum(each["result"]["op"] == "Projections" and each["became"] == "onnx" for each in fusions)
            row(name, measurement, count, f"{output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main(sys.argv[1])
