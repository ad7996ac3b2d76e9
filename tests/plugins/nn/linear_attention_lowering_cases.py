"""Linear attention, causal convolutions and gated norms as primitive ops, for tests and for the benchmark."""

import math
from functools import partial

import numpy as np

from tests.plugins.differential import CUDA_TARGET, STANDARD_TARGET, LoweringCase
from tests.plugins.experts.mixtures import add_node
from tests.plugins.nn.lowering_cases import ACTIVATIONS

TARGETS = ("onnxruntime", CUDA_TARGET, STANDARD_TARGET)
NARROW = ("float32", "float16")
RULES = ("linear", "gated", "delta", "gated_delta")
END = 2**63 - 1


def add_inputs(g, rule, leading, key_size, value_size, *, per_row=False):
    """Return query, key, value, decay and beta with the axes `leading`, and the state. The rule may lack gates."""
    query, key = (g.input(name, (*leading, key_size)) for name in ("query", "key"))
    value = g.input("value", (*leading, value_size))
    decay = g.input("decay", (*leading, *[key_size] * per_row)) if "gated" in rule else None
    beta = g.input("beta", leading) if "delta" in rule else None
    return query, key, value, decay, beta, g.input("state", (*leading[:2], key_size, value_size))


def keep_stable(feed):
    """Keys have at most unit length, decays are negative and rates are below 1. Non-finite values stay."""

    def bound(name, function):
        x = feed.get(name)
        return {} if x is None else {name: np.where(np.isfinite(x), function(x), x).astype(x.dtype)}

    keys = bound("key", lambda x: np.tanh(x) / math.sqrt(x.shape[-1]))
    return feed | keys | bound("decay", lambda x: -np.abs(np.tanh(x))) | bound("beta", lambda x: np.abs(np.tanh(x)))


def build_step(rule, g, *, head_count=4, key_size=16, value_size=32, per_row=False, reads_old_state=False):
    query, key, value, decay, beta, state = add_inputs(
        g, rule, ("batch", head_count), key_size, value_size, per_row=per_row
    )
    column, old_state = g.Unsqueeze(key, [3]), state
    if decay:
        state = state * g.Unsqueeze(g.Exp(decay), [3] if per_row else [2, 3])
    if beta:
        value = (value - g.ReduceSum(state * column, [2], keepdims=0)) * g.Unsqueeze(beta, [2])
    state = state + column * g.Unsqueeze(value, [2])
    scaled = g.Unsqueeze(query * key_size**-0.5, [3])
    return {"y": g.ReduceSum((old_state if reads_old_state else state) * scaled, [2], keepdims=0), "present": state}


def build_loop(
    g, *, op="Scan", head_counts=(4, 4, 4), length="length", returns_states=False, trip_count=None, step=None
):
    """The gated delta rule on token-major inputs. `head_counts` are those of query, key and value."""
    query_count, key_count, count = head_counts
    shapes = {
        "query": (query_count, 8),
        "key": (key_count, 8),
        "value": (count, 6),
        "decay": (count, 1),
        "beta": (1, 1),
    }
    tensors = [g.input(name, ("batch", length, *shape)) for name, shape in shapes.items()]
    initial, state_type = g.input("state", ("batch", count, 8, 6)), (("batch", count, 8, 6), g.dtype)

    def repeat_heads(x, own_count, new_count):
        return x if own_count >= new_count else g.Gather(x, np.arange(new_count) * own_count // new_count, axis=1)

    def run_step(state, query, key, value, decay, beta):
        key, state = repeat_heads(key, key_count, count), state * g.Unsqueeze(g.Exp(decay), [3])
        update = (g.Unsqueeze(value, [2]) - g.Unsqueeze(key, [2]) @ state) * g.Unsqueeze(beta, [3])
        state = state + g.Unsqueeze(key, [3]) @ (step(g, update) if step else update)
        row = g.Unsqueeze(repeat_heads(query, query_count, count), [2])
        y = g.Squeeze(row @ repeat_heads(state, count, query_count), [2]) * 0.25
        states = [(g.Identity(state), state_type)] if returns_states else []
        return [(state, state_type), (y, (("batch", max(head_counts), 6), g.dtype)), *states]

    if op == "Scan":
        items = {f"{name}_t": (("batch", *shape), g.dtype) for name, shape in shapes.items()}
        body = g.subgraph("step", run_step, state_t=state_type, **items)
        sequences = [g.Transpose(x, perm=[1, 0, 2, 3]) for x in tensors]
        results = add_node(g, "Scan", 2 + returns_states, initial, *sequences, body=body, num_scan_inputs=5)
    else:

        def run_iteration(index, condition, state):
            items = (g.Gather(x, index, axis=1) for x in tensors)
            return [(g.Identity(condition), ((), bool)), *run_step(state, *items)]

        body = g.subgraph("step", run_iteration, index=((), np.int64), condition=((), bool), state_t=state_type)
        limit = g.Gather(g.Shape(tensors[0]), np.int64(1)) if trip_count is None else np.int64(trip_count)
        results = add_node(g, "Loop", 2 + returns_states, limit, np.array(True), initial, body=body)
    present, y, *states = results
    outputs = {"y": g.Transpose(y, perm=[1, 0, 2, 3]), "present": g.Reshape(present, [-1, count, 8, 6])}
    return outputs | ({"states": g.Transpose(*states, perm=[1, 0, 2, 3, 4])} if states else {})


def invert_by_substitution(g, lower, size):
    """Return the inverse of I - lower, a row at a time."""
    for index in range(1, size):
        row = g.Slice(lower, [index], [index + 1], [3])
        update = g.Pad(row @ lower, [0, 0, 0, index, 0, 0, 0, 0, size - index - 1, 0])
        lower = lower + update
    return lower + np.eye(size, dtype=g.dtype)


def invert_by_squaring(g, lower, size):
    """Return the inverse of I - lower, as (I + lower) (I + lower^2) (I + lower^4) ..."""
    inverse = lower + np.eye(size, dtype=g.dtype)
    for _ in range((size - 1).bit_length() - 1):
        lower = lower @ lower
        inverse = inverse + inverse @ lower
    return inverse


def build_chunks(
    rule,
    g,
    *,
    length=7,
    chunk_size=4,
    chunk_count=2,
    head_count=2,
    key_size=16,
    value_size=32,
    invert=invert_by_substitution,
    window=math.inf,
    folds_into_batch=False,
):
    """Later chunks are zeros if `length` is dynamic and exceeds `chunk_count` chunks."""
    *tokens, state = add_inputs(g, rule, ("batch", head_count, length), key_size, value_size)
    size = g.Slice(g.Shape(tokens[0]), [2], [3])
    padding = g.Mod(g.Neg(size), [chunk_size])

    def split_chunks(x, width):
        x = g.Unsqueeze(x, [3]) if width == 1 else x
        padded = g.Pad(x, g.Concat([0] * 6, padding, [0], axis=0))
        return g.Reshape(padded, [0, 0, -1, chunk_size, width])

    def transpose(x):
        return g.Transpose(x, perm=[0, 1, 2, 4, 3])

    widths = (key_size, key_size, value_size, 1, 1)
    query, key, value, decay, beta = (x and split_chunks(x, width) for x, width in zip(tokens, widths, strict=True))
    distance = np.subtract.outer(np.arange(chunk_size), np.arange(chunk_size))
    is_visible = (distance >= 0) & (distance < window)
    weights, reading_query, writing_key, reading_key = is_visible.astype(g.dtype), query, key, key
    if decay:
        total = g.CumSum(decay, np.array(3))
        weights = g.Exp(g.Where(is_visible, total - transpose(total), -math.inf))
        last = g.Slice(total, [-1], [END], [3])
        reading_query, reading_key, writing_key = query * g.Exp(total), key * g.Exp(total), key * g.Exp(last - total)
    scores = (query @ transpose(key)) * weights
    if beta:
        lower = g.Neg(g.Trilu(((key * beta) @ transpose(key)) * weights, np.array(-1), upper=0))
        inverse = invert(g, lower, chunk_size)
        value, reading_key = inverse @ (value * beta), inverse @ (reading_key * beta)
    outputs, writing_key = [], transpose(writing_key)
    for index in range(chunk_count):

        def take(x, index=index):
            return g.Gather(x, np.array(index), axis=2)

        update = take(value) - take(reading_key) @ state if beta else take(value)
        outputs.append(take(reading_query) @ state + take(scores) @ update)
        state = (state * g.Exp(take(last)) if decay else state) + take(writing_key) @ update
    y = g.Concat(*outputs, axis=2)
    if folds_into_batch:
        # The dynamo exporter takes the number of chunks for static, and the batch size for the dynamic one.
        y = g.Pad(y, g.Concat([0] * 6, size + padding - [chunk_size * chunk_count], [0], axis=0))
        y = g.Reshape(y, [-1, head_count, chunk_size * chunk_count, value_size])
    elif isinstance(length, str):
        y = g.Pad(y, g.Concat([0] * 6, size, [0], axis=0))
    return {"y": g.Slice(y, [0], size, [2]), "present": state}


def build_convolution(g, *, length, channel_count=64, tap_count=4, dilation=1, state_length=0, has_activation=True):
    x, span = g.input("x", ("batch", channel_count, length)), (tap_count - 1) * dilation
    weights = g.weight("weight", (channel_count, 1, tap_count)), g.weight("bias", (channel_count,))
    convolve, outputs = partial(g.Conv, group=channel_count, dilations=[dilation]), {}
    if state_length:
        tokens = g.Concat(g.input("state", ("batch", channel_count, state_length)), x, axis=2)
        outputs["present"] = g.Slice(tokens, [-state_length], [END], [2])
        y = convolve(tokens, *weights)
        y = g.Slice(y, [state_length - span], [END], [2]) if state_length > span else y
    else:
        y = g.Slice(convolve(x, *weights, pads=[span, span]), [0], [-span], [2])
    return {"y": y * g.Sigmoid(y) if has_activation else y, **outputs}


def build_gated_norm(g, *, shape=("batch", 64), activation="silu"):
    x, gate = g.input("x", shape), g.input("gate", shape)
    normalized = x / g.Sqrt(g.ReduceMean(x * x, axes=[-1]) + 1e-5) * g.weight("scale", shape[-1:], 1.0)
    return normalized * (gate * g.Sigmoid(gate) if activation == "silu" else g.Sigmoid(gate))


def build_gated_unit(g, *, name, is_packed=False):
    if is_packed:
        up, gate = add_node(g, "Split", 2, g.input("x", ("batch", 16)), axis=1)
    else:
        gate, up = g.input("gate", ("batch", 8)), g.input("up", ("batch", 8))
    return ACTIVATIONS[name](g, gate) * up


def create_attention_case(name, build, **fields):
    fields = {
        "targets": TARGETS,
        "dtypes": ("float32",),
        "may_raise_if_empty": True,
        "adjust_feed": keep_stable,
    } | fields
    return LoweringCase(f"linear_attention_{name}", "LinearAttention", build, **fields)


def create_convolution_case(name, dtypes=("float32",), sizes=None, **options):
    return LoweringCase(
        f"causal_conv_{name}",
        "CausalConvWithState",
        partial(build_convolution, **options),
        targets=TARGETS,
        dtypes=dtypes,
        sizes=sizes or {},
        may_raise_if_empty=True,
    )


CASES = [
    *(create_attention_case(f"{rule}_step", partial(build_step, rule)) for rule in RULES),
    create_attention_case("row_decay", partial(build_step, "gated_delta", key_size=64, value_size=64, per_row=True)),
    create_attention_case("delta_chunks", partial(build_chunks, "delta")),
    create_attention_case("gated_delta_chunks", partial(build_chunks, "gated_delta")),
    create_attention_case(
        "dynamic_chunks", partial(build_chunks, "gated_delta", length="length"), sizes={"length": 11}
    ),
    create_attention_case(
        "gated_chunks", partial(build_chunks, "gated"), refusals={"onnxruntime": "faster"}, targets=("onnxruntime",)
    ),
    create_attention_case(
        "wide_chunks",
        partial(build_chunks, "delta", key_size=96, value_size=128),
        refusals={"onnxruntime": "slower"},
        targets=("onnxruntime",),
    ),
    create_attention_case("scan", build_loop),
    # After no iteration, onnxruntime's Loop has 0 for every dynamic size of a scan output.
    create_attention_case(
        "loop_of_shared_keys", partial(build_loop, op="Loop", head_counts=(2, 2, 4)), fixed_dims=("length",)
    ),
    create_attention_case("scan_of_shared_states", partial(build_loop, head_counts=(4, 2, 2))),
    create_attention_case(
        "scan_of_all_states",
        partial(build_loop, returns_states=True),
        refusals={"onnxruntime": "each token"},
        targets=("onnxruntime", STANDARD_TARGET),
    ),
    *(
        LoweringCase(
            f"{op}_{name}",
            op,
            partial(build_gated_unit, name=name, is_packed=name == "tanh_gelu"),
            targets=(STANDARD_TARGET,),
            dtypes=("float32",),
            may_raise_if_empty=True,
        )
        for op, name in (("SwiGLU", "silu"), ("GeGLU", "tanh_gelu"), ("GeGLU", "sigmoid_gelu"))
    ),
    create_convolution_case("step", length=1, state_length=3, dtypes=NARROW),
    create_convolution_case("step_on_longer_state", length=1, state_length=4),
    create_convolution_case("dilated", length="length", state_length=4, tap_count=3, dilation=2, has_activation=False),
    create_convolution_case("long_on_longer_state", length="length", state_length=4, sizes={"length": 20}),
    create_convolution_case("short_prompt", length=5),
    create_convolution_case("prompt", length="length"),
    *(
        LoweringCase(
            f"gated_rms_norm_{activation}",
            "GatedRMSNorm",
            partial(build_gated_norm, activation=activation),
            {"onnxruntime": "slower"},
            TARGETS[:2],
            NARROW,
        )
        for activation in ("silu", "sigmoid")
    ),
]
