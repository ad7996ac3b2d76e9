"""Fuse an ONNX case for every target that runs, and let onnxruntime compare the outputs."""

import onnx

import scopefuse
from tests.zoo.runtimes import assert_same_outputs

TARGETS = ("onnx", "onnxruntime", "function")


def fuse_everywhere(case, op, *, native=TARGETS[:2], count=1):
    """`native` names the targets that must have a kernel for `op`. Returns the default target's outcome."""
    outcomes = {target: scopefuse.fuse(case.model, target=target) for target in TARGETS}
    for target, (model, report) in outcomes.items():
        fusions = [fusion for fusion in report.fusions if fusion.result.op == op]
        expected = target if target in (*native, "function") else "inline"
        assert [fusion.became for fusion in fusions] == [expected] * count, [f.note for f in fusions] or report.refusals
        assert not any(fusion.unverified for fusion in fusions)
        if target != "onnxruntime":
            onnx.checker.check_model(model, full_check=True)
        assert_same_outputs(case, model)
    return outcomes["onnx"]


def types(model):
    return [node.op_type for node in list_fast_path(model.graph)]


def list_fast_path(graph):
    """Return the nodes of `graph` and of its then branches, which hold the kernels."""
    branches = (a.g for node in graph.node for a in node.attribute if a.name == "then_branch")
    return [*graph.node, *(node for branch in branches for node in list_fast_path(branch))]
