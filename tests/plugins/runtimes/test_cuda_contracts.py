"""The nodes that onnxruntime-cuda emits, against a table of the CUDA kernels. No test here needs a GPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from scopefuse_runtimes.cuda.profile import PROFILE
from tests.plugins.differential import CUDA_TARGET
from tests.plugins.nn import lowering_cases
from tests.plugins.runtimes import contracts, cuda_lowering_cases
from tests.plugins.runtimes.attention_lowering_cases import DECODER, ENCODER, Layer
from tests.plugins.test_lowerings import CASES
from tests.zoo import torch_layers
from tests.zoo.onnx_builder import Graph

DTYPE_CODES = {"bool": "bool", "bfloat16": "bf16"} | {
    f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def fuse_for_cuda(model, **options):
    """Return the fused model's nodes that work on data, and the report."""
    fused, report = contracts.fuse_and_check(model, **options)
    return [node for node in contracts.list_typed_nodes(fused) if not node.outputs[0].is_size], report


def create_model(build, dtype="float16", opset=17):
    g = Graph(opset, np.dtype(dtype).type)
    return g.case(build(g), feeds=[{}]).model


def list_op_types(nodes):
    return [node.op.removeprefix("com.microsoft.") for node in nodes]


# test_cuda_outputs.py checks the target's own cases.
@pytest.mark.parametrize("case", [case for case in CASES if CUDA_TARGET not in case.targets], ids=lambda x: x.name)
def test_inherited_lowerings_emit_only_nodes_with_cuda_kernels(case):
    model, _ = case.create_model("float16" if "float16" in case.dtypes else "float32")
    contracts.fuse_and_check(model, **case.options)


@pytest.mark.parametrize("name", torch_layers.cases)
def test_exports_get_only_nodes_with_cuda_kernels(name):
    _, report = fuse_for_cuda(torch_layers.cases[name]().model)
    assert CUDA_TARGET in {fusion.became for fusion in report.fusions}


@pytest.mark.parametrize("op", PROFILE.kernel_dtypes)
def test_profile_has_the_dtypes_of_the_newest_kernel(op):
    _, _, types = max(contracts.load_kernels()[op], key=lambda kernel: kernel[0])
    assert {DTYPE_CODES[dtype] for dtype in PROFILE.kernel_dtypes[op]} == set(types.get("T") or types["T1"])


def test_contracts_report_a_missing_kernel_and_a_broken_limit():
    def build(g):
        image = g.MaxPool(g.input("x", ["b", 6, 4, 4]), kernel_shape=[1, 1])
        sequence = g.GRU(g.input("s", ["t", "b", 2]), g.weight("w", (1, 3, 2)), g.weight("r", (1, 3, 1)), hidden_size=1)
        return {"image": image, "sequence": sequence}

    nodes = contracts.list_typed_nodes(create_model(build, opset=22))
    violations = [violation for node in nodes for violation in contracts.list_violations(node)]
    assert violations == ["MaxPool 22 has no kernel for ['f16']", "GRU: linear_before_reset"]


def test_skip_norm_takes_the_bias_of_the_projection():
    build = partial(cuda_lowering_cases.build_biased_skip_norm, lowering_cases.standardize, "scale bias", ["b", 16])
    nodes, _ = fuse_for_cuda(create_model(build))
    assert list_op_types(nodes) == ["MatMul", "MatMul", "SkipLayerNormalization"]
    assert nodes[-1].inputs[4].shape == (16,)


def test_skip_norm_takes_the_bias_of_a_gemm():
    nodes, _ = fuse_for_cuda(create_model(cuda_lowering_cases.build_skip_norm_after_gemm))
    assert [len(node.inputs) for node in nodes if node.op == "Gemm"] == [2]
    assert nodes[-1].inputs[4].shape == (16,)


@pytest.mark.parametrize(("width", "has_kernel"), [(1280, True), (1024, False)])
def test_geglu_takes_its_bias_at_the_widths_of_the_kernel(width, has_kernel):
    nodes, _ = fuse_for_cuda(create_model(partial(cuda_lowering_cases.build_geglu, width=width)))
    assert (list_op_types(nodes) == ["MatMul", "BiasSplitGelu"]) == has_kernel


def test_one_pass_variance_is_refused_on_graph_inputs():
    build = partial(lowering_cases.build_skip_norm, lowering_cases.standardize, ["b", 16], "scale bias")
    nodes, report = fuse_for_cuda(create_model(build))
    assert list_op_types(nodes) == ["Add", "LayerNormalization"]
    assert "variance" in report.fusions[-1].note


@pytest.mark.parametrize("size", [("h", "w"), (32, 32)])
def test_group_norm_takes_its_silu(size):
    build = partial(cuda_lowering_cases.build_group_norm, channel_count=320, group_count=32, size=size)
    nodes, _ = fuse_for_cuda(create_model(build))
    assert list_op_types(nodes) == ["Conv", "Transpose", "GroupNorm", "Transpose"]
    assert nodes[2].attrs["activation"] == 1


def test_silu_stays_apart_from_a_group_norm_that_is_read_elsewhere():
    def build(g):
        y = cuda_lowering_cases.build_group_norm(g, has_silu=False)
        return {"y": y * g.Sigmoid(y), "normalized": y}

    nodes, _ = fuse_for_cuda(create_model(build))
    assert list_op_types(nodes) == ["Conv", "Transpose", "GroupNorm", "Transpose", "QuickGelu"]


@pytest.mark.parametrize(("channel_count", "group_count"), [(6, 2), (2048, 2)])
def test_group_norm_is_refused_for_an_unsupported_group_size(channel_count, group_count):
    build = partial(cuda_lowering_cases.build_group_norm, channel_count=channel_count, group_count=group_count)
    nodes, report = fuse_for_cuda(create_model(build))
    assert "GroupNorm" not in list_op_types(nodes)
    assert "even group size" in report.fusions[0].note


@pytest.mark.parametrize("size", [("h", "w"), (32, 32)])
def test_standard_group_normalization_gets_a_kernel(size):
    def build(g):
        image = g.Conv(g.input("x", ["b", 3, *size]), g.weight("kernel", (320, 3, 1, 1)))
        return g.GroupNormalization(image, g.weight("scale", (320,)), g.weight("bias", (320,)), num_groups=32)

    nodes, _ = fuse_for_cuda(create_model(build, opset=21))
    assert list_op_types(nodes) == ["Conv", "Transpose", "GroupNorm", "Transpose"]


def list_attention_kernels(nodes):
    return [
        (node.op.split(".")[-1], contracts.select_attention_kernel(node)) for node in nodes if "Attention" in node.op
    ]


@pytest.mark.parametrize(
    ("layer", "assumption", "kernel"),
    [
        (Layer(), None, "flash"),
        (Layer(is_causal=True), None, "flash"),
        (ENCODER, None, "cudnn"),
        (ENCODER, "right-padded", "cudnn"),
        (ENCODER, "ones", "flash"),
    ],
)
def test_self_attention_takes_its_projection_in_float16(layer, assumption, kernel):
    nodes, _ = fuse_for_cuda(create_model(layer.build), assume={"mask": assumption} if assumption else {})
    assert list_attention_kernels(nodes) == [("Attention", kernel)]
    nan_term_count = layer.is_causal or assumption == "right-padded"
    assert [node.inputs[1].shape[-1] for node in nodes if node.op == "MatMul"] == [1] * nan_term_count


@pytest.mark.parametrize(("assume", "further_kernels"), [({}, ["other"]), ({"mask": "ones"}, [])])
def test_decoder_has_a_flash_kernel_with_its_rotation_and_packed_projection(assume, further_kernels):
    nodes, _ = fuse_for_cuda(create_model(DECODER.build), assume=assume)
    assert sorted(kernel for _, kernel in list_attention_kernels(nodes)) == ["flash"] * 3 + further_kernels
    rotating = [node for node in nodes if node.attrs.get("do_rotary")]
    assert [(*node.inputs[1:3], contracts.select_attention_kernel(node)) for node in rotating] == [
        (None, None, "flash")
    ] * 2


@pytest.mark.parametrize("has_query_source", [False, True])
def test_decoder_tests_its_values_unless_they_are_projections_of_one_tensor(has_query_source):
    layer = replace(DECODER, takes_embeddings=True, has_query_source=has_query_source)
    nodes, _ = fuse_for_cuda(create_model(layer.build))
    assert ("ReduceSumSquare" in list_op_types(nodes)) == has_query_source


def test_float32_decoder_gets_no_group_query_attention():
    nodes, _ = fuse_for_cuda(create_model(DECODER.build, "float32"))
    assert {op for op, _ in list_attention_kernels(nodes)} == {"MultiHeadAttention"}
