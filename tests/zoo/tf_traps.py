"""GraphDefs that are easy to fuse incorrectly."""

import random

import numpy as np

from .case import Registry
from .data import runs_at
from .libraries import tf
from .tf_builder import affine, gelu, graph_case, layer_norm, rotary_tables

traps = Registry("tf")
SQUARE = ("batch", 16, 16)
HEADS = ("batch", 4, "length", 8)


def tensor(name):
    return tf.get_default_graph().get_tensor_by_name(f"{name}:0")


def variable(name):
    """The handle of a scalar variable. It has no value until the graph writes one."""
    return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name, name=name)


def write(handle, value):
    return tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def read(handle, after):
    with tf.control_dependencies([after]):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def colocate(model):
    nodes = {node.name: node for node in model.node}
    nodes["outside"].attr["_class"].list.s.append(b"loc:@ln/variance")
    nodes["ln/gamma"].attr["_class"].list.s.append(b"loc:@x")


@traps
@graph_case(edit=colocate)
def colocation(x):
    """An outside node is placed with an inner node, and a weight with the input."""
    return layer_norm(x) + tf.sin(x, "outside")


@traps
@graph_case()
def control_edges(x):
    """Only edges into the layer and out of its middle put the write before the read."""
    state, weights = variable("state"), affine(x)
    with tf.control_dependencies([write(state, tf.reduce_max(x))]):
        y = layer_norm(x, weights=weights)
    return y + read(state, after=tensor("ln/variance"))


@traps
@graph_case({"LayerNorm": 1}, dtype=np.float16, atol=0.02, runs=runs_at(1.0, 3.0, 0.05))
def float16(x):
    """Epsilon is stored as half-precision bits, and matters on the last run."""
    return layer_norm(x, epsilon=0.02)


@traps
@graph_case({"LayerNorm": 1, "Gelu": 1})
def inside_function(x):
    """The layers live in a library function that captures its weights."""
    weights = affine(x)

    @tf.function(autograph=False)
    def block(x):
        return gelu(layer_norm(x, weights=weights))

    return block(x)


@traps
@graph_case()
def inside_v1_while(x):
    """In a frame, weights arrive through Enter and constants have a control edge."""
    weights, was_v2 = affine(x), tf.control_flow_v2_enabled()
    tf.disable_control_flow_v2()
    try:
        return tf.while_loop(
            lambda step, _: step < tf.shape(x)[0], lambda step, y: (step + 1, layer_norm(y, weights=weights)), (0, x)
        )[1]
    finally:
        if was_v2:
            tf.enable_control_flow_v2()


@traps
@graph_case()
def leaky_slope_above_one(x):
    """The ops of a leaky ReLU, but it is the positive side that is scaled."""
    with tf.name_scope("LeakyRelu"):
        return tf.maximum(1.25 * x, x)


@traps
@graph_case()
def leave_and_reenter(x):
    """The variance passes through another scope, so the norm's scope as one node would be a cycle."""

    def detour(variance):
        with tf.name_scope("monitor/"):
            return tf.identity(variance)

    return layer_norm(x, on_variance=detour)


@traps
@graph_case(q=HEADS, k=HEADS, v=HEADS)
def live_dropout_inside(q, k, v):
    """The second output shows, for any random mask, that dropout is still active."""

    def attend(name, dropout):
        with tf.name_scope(name):
            return tf.matmul(dropout(tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * 8**-0.5)), v)

    plain, dropped = attend("plain", lambda p: p), attend("dropped", lambda p: tf.nn.dropout(p, rate=0.5))
    return plain, tf.cast(tf.reduce_max(tf.abs(plain - dropped)) > 0.01 * tf.reduce_max(tf.abs(v)), tf.float32)


@traps
@graph_case()
def ln_unbiased_variance(x):
    """The variance is rescaled by n / (n - 1)."""
    return layer_norm(x, on_variance=lambda variance: variance * (16 / 15))


@traps
@graph_case(never=("LayerNorm",), x=SQUARE)
def ln_variance_other_axis(x):
    """The usual names and op counts, but the mean and the variance run over different axes."""
    with tf.name_scope("LayerNorm"):
        gamma, beta = affine(x)
        mean = tf.reduce_mean(x, 2, keepdims=True)
        variance = tf.reduce_mean(tf.squared_difference(x, tf.stop_gradient(mean)), 1, keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-5)


@traps
@graph_case({"LayerNorm": 1})
def node_named_like_scope(x):
    """Other nodes have the scope's own name and the names that a fused node might get."""
    y = layer_norm(tf.sin(x, "ln"), "ln/")
    for name in ("ln/LayerNorm", "ln/fused", "ln_1", "ln_fused", "LayerNorm"):
        y = tf.sin(y, name)
    return y


@traps
@graph_case({"RoPE": 1}, x=("batch", "length", 4, 8))
def rope_interleaved(x):
    """Full-width tables as in half rotation, but adjacent channels are paired."""
    cos, sin = rotary_tables(x, 8, lambda rates: np.repeat(rates, 2))
    with tf.name_scope("rotate_half"):
        return x * cos + tf.reshape(tf.stack([-x[..., 1::2], x[..., ::2]], -1), tf.shape(x)) * sin


@traps
@graph_case({"LayerNorm": 2})
def shared_constant(x):
    """A second norm and an unrelated op read weights that live in the first norm's scope."""
    first = layer_norm(x, "first")
    gamma, beta = tensor("first/gamma"), tensor("first/beta")
    return layer_norm(tf.sin(first), "second", weights=(gamma, beta)), tf.cos(x) * gamma


def shorten_gamma(model):
    value = next(node for node in model.node if node.name == "ln/gamma").attr["value"].tensor
    value.ClearField("tensor_content")
    value.float_val.extend([0.5, -1.25, 2.0, 1.5])


@traps
@graph_case({"LayerNorm": 1}, edit=shorten_gamma)
def short_constant(x):
    """The scale lists four values for sixteen elements, so its last value repeats."""
    return layer_norm(x)


@traps
@graph_case(runs=runs_at(1.0, 60.0, 0.003))
def softmax_clamped_logits(x):
    """The logits are clamped instead of shifted, which shows only when they are large."""
    with tf.name_scope("softmax"):
        powers = tf.exp(tf.minimum(x, 25.0))
        return powers / tf.reduce_sum(powers, -1, keepdims=True)


def strip_defaults(model):
    for node in model.node:
        for attr in tf.Graph().op_def_for_type(node.op).attr:
            if attr.HasField("default_value") and node.attr.get(attr.name) == attr.default_value:
                del node.attr[attr.name]


@traps
@graph_case(edit=strip_defaults, x=(16, 16))
def stripped_default_attrs(x):
    """An absent `keep_dims` is false, so only the second of these two scopes is a norm."""
    return layer_norm(x, keepdims=False), layer_norm(x)


def split_devices(model):
    for node in model.node:
        node.device = f"/device:CPU:{int(node.name.startswith(('ln/Rsqrt', 'ln/mul', 'ln/add')))}"


@traps
@graph_case(edit=split_devices)
def two_devices(x):
    """The statistics are on one device and the scaling on another."""
    return layer_norm(x)


def shuffle(model):
    rng = random.Random(0)
    rank = {node.name: rng.random() for node in model.node}
    model.node.sort(key=lambda node: rank[node.name])
    for node in model.node[::2]:
        node.input[:] = [f"{name}:0" for name in node.input]


@traps
@graph_case({"LayerNorm": 1, "Gelu": 1}, edit=shuffle)
def unsorted_nodes(x):
    """The nodes are in no order, and half of them write their inputs with `:0`."""
    return gelu(layer_norm(x))


@traps
@graph_case()
def variable_write_inside(x):
    """The norm stores its variance in a variable that is read after the layer."""
    state = variable("state")

    def record(variance):
        with tf.control_dependencies([write(state, tf.reduce_mean(variance))]):
            return tf.identity(variance)

    y = layer_norm(x, on_variance=record)
    return y, read(state, after=y)
