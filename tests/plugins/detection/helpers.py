"""Fusing a small model and comparing its outputs in onnxruntime or TensorFlow."""

import numpy as np

import scopefuse
from tests.zoo import Case, assert_same_outputs
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import in_form


def create_tf_case(build, *feeds, form="frames", **shapes):
    """`shapes` are as for `in_form`. Each feed lists the inputs' values in that order."""
    model = in_form(form, build, **shapes)
    outputs = sorted(f"{node.name}:0" for node in model.node if node.name[0] == "y" and node.name[1:].isdecimal())
    types = {name: shape[1] if isinstance(shape, tuple) else tf.float32 for name, shape in shapes.items()}
    present = {node.name for node in model.node}
    named = [
        {f"{n}:0": np.asarray(x, types[n].as_numpy_dtype) for n, x in zip(shapes, feed, strict=True) if n in present}
        for feed in feeds
    ]
    return Case(model, named, outputs, {})


def fuse(case, **options):
    return scopefuse.fuse(case.model, outputs=() if case.is_onnx else case.outputs, **options)


def list_results(fused):
    return [fusion.result for graph in fused.graphs for fusion in graph.fusions]


def join_reasons(fused):
    return " | ".join(declined.refusal.reason for graph in fused.graphs for declined in graph.declined)


def assert_fused(case, op, count=1):
    """Assert `count` verified results of type `op` with equal attributes, and return those."""
    fused = fuse(case)
    matches = [fusion for graph in fused.graphs for fusion in graph.fusions if fusion.result.op == op]
    assert len(matches) == count, join_reasons(fused)
    assert all(fusion.checked and fusion.result.attrs == matches[0].result.attrs for fusion in matches)
    assert_same_outputs(case, fused.model)
    return matches[0].result.attrs


def assert_refused(case, op, because=""):
    fused = fuse(case)
    assert op not in [result.op for result in list_results(fused)]
    assert because in join_reasons(fused)


def generate_boxes(*shape, extent=1.0, seed=0):
    random = np.random.default_rng(seed)
    corners = random.uniform(-0.2, 0.8, (*shape, 2))
    return (np.concatenate([corners, corners + random.uniform(0.05, 0.6, (*shape, 2))], -1) * extent).astype("float32")


def generate_noise(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")
