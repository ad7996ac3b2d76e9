"""onnxruntime's CPU kernels for linear attention models, beside the primitive ops that they could replace.

python -m tests.benchmarks.linear_attention
"""

import time
from functools import partial

from onnx import helper

from tests.benchmarks.measure import header, row
from tests.benchmarks.side_by_side import format_number, measure_milliseconds
from tests.plugins.differential import LoweringCase, create_session
from tests.plugins.nn import linear_attention_lowering_cases as cases

HEAD_COUNT, HEAD_SIZE, CHANNEL_COUNT, CHUNK_SIZE = 16, 128, 6144, 64
HEADS = {"head_count": HEAD_COUNT, "key_size": HEAD_SIZE, "value_size": HEAD_SIZE}


def add_kernel(g, op, inputs, *, has_state=True, **attrs):
    names = [value.name if value else "" for value in inputs]
    output = g.Identity(inputs[0])
    g.nodes[-1] = helper.make_node(op, names, [output.name, *["present"] * has_state], domain="com.microsoft", **attrs)
    return output


def build_attention_kernel(rule, length, g):
    query, key, value = (g.input(name, (1, length, HEAD_COUNT * HEAD_SIZE)) for name in ("query", "key", "value"))
    state = g.input("state", (1, HEAD_COUNT, HEAD_SIZE, HEAD_SIZE))
    decay = g.input("decay", (1, length, HEAD_COUNT)) if "gated" in rule else None
    beta = g.input("beta", (1, length, HEAD_COUNT)) if "delta" in rule else None
    attrs = {"q_num_heads": HEAD_COUNT, "kv_num_heads": HEAD_COUNT, "update_rule": rule}
    return add_kernel(g, "LinearAttention", [query, key, value, state, decay, beta], **attrs)


def build_convolution_kernel(length, g):
    x, state = g.input("x", (1, CHANNEL_COUNT, length)), g.input("state", (1, CHANNEL_COUNT, 3))
    weights = g.weight("weight", (CHANNEL_COUNT, 1, 4)), g.weight("bias", (CHANNEL_COUNT,))
    y = add_kernel(g, "CausalConvWithState", [x, *weights, state])
    return y * g.Sigmoid(y)


def build_norm_kernel(shape, g):
    inputs = g.input("x", shape), g.weight("scale", shape[-1:], 1.0), g.input("gate", shape)
    return add_kernel(g, "GatedRMSNorm", inputs, has_state=False)


def list_comparisons():
    """Yield a title, and the builders of the primitive ops and of the kernel."""
    for rule in cases.RULES:
        yield f"{rule}, step", partial(cases.build_step, rule, **HEADS), partial(build_attention_kernel, rule, 1)
    chunks = partial(cases.build_chunks, length=4 * CHUNK_SIZE, chunk_size=CHUNK_SIZE, chunk_count=4, **HEADS)
    for title, rule, invert in (
        ("gated", "gated", None),
        ("gated_delta, inverse by substitution", "gated_delta", cases.invert_by_substitution),
        ("gated_delta, inverse by squaring", "gated_delta", cases.invert_by_squaring),
    ):
        kernel = partial(build_attention_kernel, rule, 4 * CHUNK_SIZE)
        yield f"{title}, {4 * CHUNK_SIZE} tokens", partial(chunks, rule, invert=invert), kernel
    for length in (1, 16, 64, 512):
        primitives = partial(cases.build_convolution, length=length, channel_count=CHANNEL_COUNT, state_length=3)
        yield f"convolution, {length} tokens", primitives, partial(build_convolution_kernel, length)
    shape = (128 * HEAD_COUNT, HEAD_SIZE)
    yield "gated RMSNorm, 128 tokens", partial(cases.build_gated_norm, shape=shape), partial(build_norm_kernel, shape)


def create_run(build):
    case = LoweringCase("", "", build, adjust_feed=cases.keep_stable)
    model, inputs = case.create_model()
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    session = create_session(model.SerializeToString(), optimize=True)
    return partial(session.run, None, case.create_feed(inputs, {"batch": 1}))


def main():
    header("layer", "primitive ops, ms", "kernel, ms", "speedup")
    for title, *builders in list_comparisons():
        runs = dict(enumerate(map(create_run, builders)))
        primitives, kernel = measure_milliseconds(runs, time.process_time).values()
        row(title, format_number(primitives), format_number(kernel), f"{primitives / kernel:.2f}x")


if __name__ == "__main__":
    main()
