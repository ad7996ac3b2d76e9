"""Raising the opset, against onnx's schemas and onnxruntime's kernels."""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import scopefuse
from scopefuse.formats.onnx import opsets, signatures
from scopefuse.formats.onnx.opset_policy import OpsetPolicy
from scopefuse.formats.onnx.reader import OLDEST_KNOWN_OPSET
from scopefuse.registry import Registry
from scopefuse_runtimes.onnxruntime import CPU
from tests.zoo import assert_same_outputs, run
from tests.zoo.claims import SIZES, assert_close, floats, infer_main_graph
from tests.zoo.libraries import ort
from tests.zoo.onnx_builder import Graph, layer_norm
from tests.zoo.onnx_ops import OPS, OnnxOp

NEWEST = signatures.NEWEST_KNOWN_OPSET
SCHEMAS = defaultdict(dict)
for schema in onnx.defs.get_all_schemas_with_history():
    if not schema.domain and schema.since_version <= NEWEST:
        SCHEMAS[schema.name][schema.since_version] = schema

# New attributes whose default is not the old behaviour, or that some nodes must set. No schema shows that.
MEANING_CHANGED = {("GroupNormalization", 21), ("Resize", 13), ("RoiAlign", 16), ("Split", 18), ("Upsample", 11)}
MEANING_CHANGED |= {("HammingWindow", 29), ("MeanVarianceNormalization", 29)}
UNTABLED = [OnnxOp("DFT", (floats("n", "h", 4, 1),), attrs, 1, 17, False) for attrs in ({}, {"axis": 2, "onesided": 1})]
PASSES = [origin.name for origin, _ in Registry((), ()).passes]


def breaks(old, new):
    """Whether some valid node of the old version is invalid in the new one, or gets other defaults."""
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    for name, attribute in new.attributes.items():
        before = old.attributes.get(name)
        if attribute.required and not (before and before.required):
            return True
        if before and (before.type, before.default_value) != (attribute.type, attribute.default_value):
            return True
    for before, after in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
        if len(after) < len(before) or any(added.option == single for added in after[len(before) :]):
            return True
        for a, b in zip(before, after, strict=False):
            if not a.types <= b.types or (b.option == single and a.option != single):
                return True
    return new.deprecated or not old.attributes.keys() <= new.attributes.keys()


def test_exactly_the_breaking_changes_are_listed():
    breaking = {
        (op, new)
        for op, versions in SCHEMAS.items()
        for old, new in itertools.pairwise(sorted(versions))
        if new > OLDEST_KNOWN_OPSET and breaks(versions[old], versions[new])
    }
    assert {
        (op, change[0]) for op, changes in opsets.CHANGES.items() for change in changes
    } == breaking | MEANING_CHANGED


def test_shipped_versions_are_those_of_onnx():
    assert {op: signatures.first_version(op) for op in SCHEMAS} == {op: min(each) for op, each in SCHEMAS.items()}
    for opset in range(OLDEST_KNOWN_OPSET, min(NEWEST, onnx.defs.onnx_opset_version()) + 1):
        assert opsets.lowest_ir_version(opset) == helper.find_min_ir_version_for([helper.make_opsetid("", opset)])


def test_no_raise_loses_a_kernel():
    types = defaultdict(set)
    for kernel in ort.capi._pybind_state.get_all_opkernel_def():
        first, last = kernel.version_range
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            # A kernel without a last version serves only its first.
            for version in range(first, (last if last <= NEWEST else first) + 1):
                types[kernel.op_name, version].update(*kernel.type_constraints.values())
    for op, versions in SCHEMAS.items():
        for old, new in itertools.pairwise(sorted(versions)):
            # onnxruntime runs float16 through a float32 kernel, and expands functions.
            lost = types[op, old] - types[op, new] - {"tensor(float16)"}
            spared = (
                versions[new].deprecated or versions[new].has_function or versions[new].has_context_dependent_function
            )
            if lost and not spared and OLDEST_KNOWN_OPSET < new <= CPU.max_opset:
                assert any(limit.op == op and old < limit.since <= new for limit in CPU.limits), (
                    f"{op}-{new} lacks {lost}"
                )


def raised(model, opset):
    return scopefuse.fuse(model, opset=opset, disable=PASSES).model


def declare_outputs(model, arrays):
    for info, array in zip(model.graph.output, arrays, strict=True):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        info.CopyFrom(helper.make_tensor_value_info(info.name, code, [None] * array.ndim))


@pytest.mark.parametrize(
    "case",
    [case for case in OPS + UNTABLED if case.name in SCHEMAS and case.opset <= CPU.max_opset],
    ids=lambda case: case.name,
)
def test_every_later_version_gives_the_same_values(case):
    model, feed = case.model(), case.feed(SIZES[0])
    names = [info.name for info in model.graph.output]
    declare_outputs(model, before := run(model, feed, names))
    policy = OpsetPolicy(case.opset, [replace(CPU, limits=[limit for limit in CPU.limits if limit.is_fatal])])
    policy.allow_raising([infer_main_graph(model)["node"]], opsets.get_node_max_opset, None)
    reach = policy.max_opset
    versions = {*SCHEMAS[case.name], *(change[0] for change in opsets.CHANGES.get(case.name, ())), reach}
    for opset in sorted(version for version in versions if case.opset < version <= reach):
        after = raised(model, opset)
        onnx.checker.check_model(after, full_check=True)
        for expected, actual in zip(before, run(after, feed, names), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, f"at opset {opset}")


def test_every_step_has_a_case():
    oldest = defaultdict(lambda: NEWEST)
    for case in OPS + UNTABLED:
        oldest[case.name] = min(oldest[case.name], case.opset)
    stepped = [(op, version) for op, changes in opsets.CHANGES.items() for version, _, *steps in changes if steps]
    assert [(op, version) for op, version in stepped if oldest[op] >= version] == []


def test_old_softmax_keeps_an_empty_axis():
    g = Graph(opset=11)
    case = g.case(g.Softmax(g.input(shape=("batch", "length", 3, 2)), axis=2), runs=[({"batch": 2, "length": 0}, 1.0)])
    assert_same_outputs(case, raised(case.model, 17))


def test_unread_dropout_mask_may_be_declared():
    model = OnnxOp("Dropout", (floats(3),), {}, 2, 7, False).model()
    model.graph.output.pop()
    model.graph.value_info.append(helper.make_tensor_value_info("out1", TensorProto.FLOAT, [3]))
    x = np.float32([1, 2, 3])
    np.testing.assert_array_equal(run(raised(model, 17), {"in0": x}, ["out0"])[0], x)


@pytest.mark.parametrize(
    ("opset", "add", "expected"),
    [
        (9, lambda g, x: g.ScaledTanh(x, alpha=1.0, beta=2.0), 10),
        (10, lambda g, x: g.Resize(x, np.float32([1, 1, 0.5])), 11),
        (17, lambda g, x: x + 0.0 * g.RandomUniformLike(x), 22),
    ],
    ids=["experimental op", "shrinking resize", "lost kernel"],
)
def test_an_op_that_cannot_follow_holds_the_model_back(opset, add, expected):
    g = Graph(opset=opset)
    case = g.case(add(g, layer_norm(g, g.input())))
    with pytest.raises(
        scopefuse.ModelError, match=f"cannot be raised past opset {expected - 1}|from opset {expected},"
    ):
        raised(case.model, expected)
    fused, report = scopefuse.fuse(case.model)
    assert report.counts == {"LayerNorm": 1} and report.opset_after < expected
    assert_same_outputs(case, fused)


def test_no_op_is_added_that_has_no_kernel_at_the_opset():
    g = Graph()
    x = g.input()
    case = g.case(x * g.Sigmoid(x))
    for opset in (24, 25):
        fused, report = scopefuse.fuse(case.model, opset=opset)
        assert report.counts == {"Silu": 1}
        assert_same_outputs(case, fused)


def test_every_version_of_a_schema_has_its_signature():
    for op, versions in SCHEMAS.items():
        for version, schema in versions.items():
            shipped = signatures.signature(op, version)
            assert (shipped.since, shipped.inputs) == (version, [schema.min_input, schema.max_input])
            assert shipped.attributes == {name: int(each.type) for name, each in schema.attributes.items()}
