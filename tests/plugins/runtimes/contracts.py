"""What the kernels of onnxruntime 1.32's CUDA provider accept, independent of the profile that the target uses."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx

from tests.plugins.differential import CUDA_TARGET, fuse_once
from tests.zoo.libraries import ort

NEWEST_OPSET = 99
DTYPE_CODES = {
    "tensor(bool)": "bool",
    "tensor(bfloat16)": "bf16",
    "tensor(float16)": "f16",
    "tensor(float)": "f32",
    "tensor(double)": "f64",
    **{f"tensor(int{bits})": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"tensor(uint{bits})": f"u{bits}" for bits in (8, 16, 32, 64)},
}
HALF_TYPES = ("f16", "bf16")


@dataclass(frozen=True)
class Tensor:
    dtype: str | None
    shape: tuple | None
    """None for an unknown rank. A dynamic size is None."""
    is_size: bool = False
    """Whether constants and shapes determine it, so that the session folds it or computes it on the host."""


@dataclass(frozen=True)
class TypedNode:
    name: str
    op: str
    """`Op` or `domain.Op`."""
    opset: int
    inputs: list
    outputs: list
    attrs: dict

    def get_input(self, index):
        return self.inputs[index] if index < len(self.inputs) else None


@functools.cache
def load_kernels():
    """Return for each op a list of its first opset, its last opset, and the types of each type parameter."""
    kernels = defaultdict(list)
    for line in Path(__file__).with_name("cuda_kernels.txt").read_text().splitlines()[2:]:
        op, first, last, *constraints = line.split()
        types = {name: codes.split(",") for name, codes in (constraint.split("=") for constraint in constraints)}
        kernels[op].append((int(first), int(last), types))
    return dict(kernels)


@functools.cache
def load_schemas():
    schemas = defaultdict(list)
    for schema in ort.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        schemas[f"{schema.domain}.{schema.name}".removeprefix(".")].append(schema)
    return dict(schemas)


def find_schema(op, opset):
    return max((each for each in load_schemas()[op] if each.since_version <= opset), key=lambda x: x.since_version)


def list_typed_nodes(model):
    """Return the nodes of the model and of its subgraphs."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    return list(_visit_graph(onnx.shape_inference.infer_shapes(model).graph, opsets, {}))


def _visit_graph(graph, opsets, outer_tensors):
    declared = {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info, *graph.output)}

    def describe(name, *, is_size=False):
        tensor_type = declared.get(name, onnx.TypeProto.Tensor())
        sizes = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor_type.shape.dim)
        return Tensor(_get_dtype_code(tensor_type.elem_type), sizes if tensor_type.HasField("shape") else None, is_size)

    tensors = {**outer_tensors, "": None, **{info.name: describe(info.name) for info in graph.input}}
    tensors |= {x.name: Tensor(_get_dtype_code(x.data_type), tuple(x.dims), True) for x in graph.initializer}
    for node in graph.node:
        attrs = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        bodies = [value for value in attrs.values() if isinstance(value, onnx.GraphProto)]
        inputs = [tensors[name] for name in node.input]
        is_size = node.op_type in ("Shape", "Size") or (not bodies and all(x.is_size for x in inputs if x))
        tensors |= {name: describe(name, is_size=is_size) for name in node.output if name}
        op, outputs = f"{node.domain}.{node.op_type}".removeprefix("."), [tensors[name] for name in node.output]
        yield TypedNode(node.name, op, opsets[node.domain], inputs, outputs, attrs)
        for body in bodies:
            yield from _visit_graph(body, opsets, tensors)


def _get_dtype_code(element_type):
    return DTYPE_CODES.get(f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})")


def has_kernel(node):
    """A kernel that is registered without a last opset matches only the schema version that it starts at."""
    schema = find_schema(node.op, node.opset)
    arguments = [
        (formal[min(index, len(formal) - 1)].typeStr, tensor.dtype)
        for formal, tensors in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
        for index, tensor in enumerate(tensors)
        if tensor and tensor.dtype
    ]
    return any(
        (first == schema.since_version if last == NEWEST_OPSET else first <= schema.since_version <= last)
        and all(dtype in types[parameter] for parameter, dtype in arguments if parameter in types)
        for first, last, types in load_kernels().get(node.op, ())
    )


def _check_group_query_attention(node):
    query, key, total_length, bias, sink = map(node.get_input, (0, 1, 6, 10, 11))
    head_count = node.attrs["num_heads"] + (0 if key else 2 * node.attrs["kv_num_heads"])
    width = query.shape and query.shape[-1]
    yield not width or width % (head_count * (16 if node.attrs.get("do_rotary") else 8)) == 0, "head size"
    yield not (bias and sink), "attention_bias with head_sink"
    yield not node.get_input(9), "flash decoding ignores position_ids"
    yield total_length.is_size, "total_sequence_length would be copied from the device"
    yield all(node.outputs[:3]) and len(node.outputs) == 3, "present outputs"


def _check_multi_head_attention(node):
    bias = node.get_input(5)
    yield not bias or bias.shape is None or len(bias.shape) == 4, "rank of attention_bias"
    yield node.attrs["num_heads"] <= 1024, "num_heads"


def _check_group_norm(node):
    image, scale, bias = node.inputs
    group_size = scale.shape[0] // node.attrs["groups"]
    yield len(image.shape) == 4 and node.attrs.get("channels_last", 1), "layout"
    yield scale.dtype == bias.dtype == "f32" and len(scale.shape) == len(bias.shape) == 1, "weights"
    yield group_size % 2 == 0 and group_size <= 512, "group size"


def _check_bias_split_gelu(node):
    x, bias = node.inputs
    yield len(x.shape) == 3 and bias.shape[0] in (2560, 5120, 6144, 10240, 12288), "shape"


def _check_experts(node):
    yield all(size >= 16 and size % 8 == 0 for size in node.inputs[4].shape[1:]), "hidden or intermediate size"


def _check_linear_attention(node):
    widths = [x.shape and x.shape[-1] for x in node.inputs[:3:2]]
    if all(widths):
        key_size, value_size = widths[0] // node.attrs["q_num_heads"], widths[1] // node.attrs["kv_num_heads"]
        yield key_size * value_size <= 24 * 1024 or (key_size in (64, 128) and value_size % 32 == 0), "state size"


def _check_skip_norm(node):
    yield all(x.shape is None or len(x.shape) in (2, 3) for x in node.inputs[:2]), "rank"
    yield all(x.shape is None or len(x.shape) == 1 for x in node.inputs[2:] if x), "rank of a weight"
    yield node.attrs["epsilon"] >= 0, "epsilon"


def _check_recurrent(node):
    defaults = {"GRU": b"sigmoid tanh", "LSTM": b"sigmoid tanh tanh", "RNN": b"tanh"}[node.op].split()
    activations = [name.lower() for name in node.attrs.get("activations", defaults)]
    yield activations in (defaults, defaults * 2), "activations"
    yield not node.attrs.keys() & {"activation_alpha", "activation_beta", "clip"}, "clip or activation parameters"
    yield not node.attrs.get("input_forget") and not node.get_input(7), "input_forget or peepholes"
    yield node.op != "GRU" or node.attrs.get("linear_before_reset"), "linear_before_reset"


CONTRACTS = {
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _check_recurrent),
    "com.microsoft.Attention": _check_multi_head_attention,
    "com.microsoft.BiasSplitGelu": _check_bias_split_gelu,
    "com.microsoft.LinearAttention": _check_linear_attention,
    "com.microsoft.MoE": _check_experts,
    "com.microsoft.GroupNorm": _check_group_norm,
    "com.microsoft.GroupQueryAttention": _check_group_query_attention,
    "com.microsoft.MultiHeadAttention": _check_multi_head_attention,
    "com.microsoft.SkipLayerNormalization": _check_skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _check_skip_norm,
}


def list_violations(node):
    """Return why the CUDA provider would not run `node`."""
    if all(tensor.is_size for tensor in node.outputs if tensor):
        return []
    if not has_kernel(node):
        return [f"{node.op} {node.opset} has no kernel for {[tensor and tensor.dtype for tensor in node.inputs]}"]
    checks = CONTRACTS[node.op](node) if node.op in CONTRACTS else ()
    return [f"{node.op}: {subject}" for is_met, subject in checks if not is_met]


def list_new_violations(original, fused):
    """Return the violations of the nodes that the original does not have."""
    existing = {(node.name, node.op) for node in list_typed_nodes(original)}
    emitted = (node for node in list_typed_nodes(fused) if (node.name, node.op) not in existing)
    return [violation for node in emitted for violation in list_violations(node)]


def fuse_and_check(model, **options):
    """Return the model for CUDA and its report. Fail unless every new node is verified and has a kernel."""
    fused, report = fuse_once(model, CUDA_TARGET, options)
    violations = list_new_violations(model, fused)
    violations += [fusion.unverified for fusion in report.fusions if fusion.unverified]
    violations += [fusion.note for fusion in report.fusions if "is not exact" in fusion.note]
    assert not violations, violations
    return fused, report


def select_attention_kernel(node):
    """Return "flash" if `node` gets a flash or cuDNN kernel from SM 8.0 on, "cudnn" if from 9.0 on, else "other"."""
    if node.inputs[0].dtype not in HALF_TYPES:
        return "other"
    if node.op == "com.microsoft.GroupQueryAttention":
        return "other" if node.get_input(10) else "flash"
    mask, bias = node.get_input(3 if node.op == "com.microsoft.Attention" else 4), node.get_input(5)
    if mask and len(mask.shape) > 1:
        return "other"
    return "cudnn" if mask or bias else "flash"
