"""Recurrent layers from Keras 3, Keras 2, TensorFlow 1 and hand-written loops, and near matches of them."""

import inspect
from functools import partial

import numpy as np

from .case import Case
from .data import noise
from .libraries import Lazy, keras, tf, tf_keras
from .loop_forms import in_form

cells = Lazy("tf_keras.src.layers.rnn.legacy_cells")

UNITS, WIDTH = 4, 3
# Full, right-padded, left-padded, with holes, and empty.
MASK = np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0], [0] * 6], bool)
LENGTHS = np.array([5, 3, 1, 4, 0], np.int32)
LAYERS = {}
LOOKALIKES = {}


def case(form, build, layers, *, steps=None, dtype=np.float32, atol=1e-5):
    """`build` names the inputs that it takes: x, and any of h, c, mask and lengths."""
    arrays = {
        "x": noise("x", [*MASK.shape, WIDTH], 1.5, 0.0, dtype),
        "h": noise("h", [len(MASK), UNITS], 0.5, 0.0, dtype),
        "c": noise("c", [len(MASK), UNITS], 0.5, 0.0, dtype),
        "mask": MASK,
        "lengths": LENGTHS,
    }
    # ONNX's RNN is written only for a static batch.
    batch = len(MASK) if "RNN" in layers else None
    shapes = {
        "x": [batch, steps, WIDTH],
        "h": [batch, UNITS],
        "c": [batch, UNITS],
        "mask": [batch, steps],
        "lengths": [batch],
    }
    names = list(inspect.signature(build).parameters)
    model = in_form(form, build, **{name: (shapes[name], arrays[name].dtype) for name in names})
    outputs = sorted(f"{node.name}:0" for node in model.node if node.name[0] == "y" and node.name[1:].isdigit())
    feeds = [{f"{name}:0": arrays[name][rows] for name in names} for rows in (slice(None), [4] * (batch or 1))]
    # The second run has one sample, with no valid step if steps can be skipped, and large values if they cannot.
    if "x" in names:
        feeds[1]["x:0"] = feeds[1]["x:0"] * 30
    return Case(model, feeds, outputs, layers, atol=atol)


def keras_case(library, form, kind, *input_names, wrap=None, steps=None, atol=1e-5, **options):
    library.utils.set_random_seed(0)
    options = {"return_sequences": True, "return_state": True, "bias_initializer": "random_normal", **options}
    if kind == "Stacked":
        stack = [library.layers.GRUCell(size, bias_initializer=options["bias_initializer"]) for size in (5, UNITS)]
        layer, layers = library.layers.RNN(stack, return_sequences=True, return_state=True), {"GRU": 2}
    else:
        layer, layers = getattr(library.layers, kind)(UNITS, **options), {kind.removeprefix("Simple"): 1}
    if wrap:
        layer, layers = library.layers.Bidirectional(layer), dict.fromkeys(layers, 2)

    def build(x, *extra_inputs):
        named = dict(zip(input_names, extra_inputs, strict=True))
        states = [named[name] for name in "hc" if name in named] * (2 if wrap else 1)
        return layer(x, mask=named.get("mask"), **({"initial_state": states} if states else {}))

    kinds = inspect.Parameter.POSITIONAL_ONLY
    build.__signature__ = inspect.Signature([inspect.Parameter(name, kinds) for name in ("x", *input_names)])
    return case(form, build, layers, steps=steps, atol=atol)


for name, library in (("keras3", keras), ("keras2", tf_keras)):
    for variant, (form, kind, input_names, options) in {
        "lstm_from_states": ("lowered", "LSTM", "h c", {}),
        "lstm_relu": ("while", "LSTM", "", {"activation": "relu"}),
        "lstm_split_kernels": ("while", "LSTM", "", {"implementation": 1, "activation": "softsign"}),
        "lstm_masked_backwards": ("while", "LSTM", "h c mask", {"go_backwards": True}),
        "lstm_unrolled": ("while", "LSTM", "", {"unroll": True, "steps": 6}),
        "lstm_unrolled_masked": ("while", "LSTM", "h c mask", {"unroll": True, "steps": 6}),
        "bilstm_masked": ("lowered", "LSTM", "h c mask", {"wrap": True}),
        "bigru_masked_last": ("while", "GRU", "mask", {"wrap": True, "return_sequences": False}),
        "gru_masked": ("lowered", "GRU", "h mask", {"use_bias": False}),
        "bigru_from_states": ("while", "GRU", "h mask", {"wrap": True, "reset_after": False}),
        "gru_reset_before": ("while", "GRU", "", {"reset_after": False, "implementation": 1, "activation": "elu"}),
        "gru_unrolled_backwards": ("while", "GRU", "h", {"unroll": True, "steps": 6, "go_backwards": True}),
        "gru_stacked_masked": ("while", "Stacked", "mask", {}),
        "rnn_masked_last": ("while", "SimpleRNN", "h mask", {"return_sequences": False}),
        "birnn_masked_leaky": ("while", "SimpleRNN", "mask", {"wrap": True, "activation": "leaky_relu"}),
        "rnn_linear": ("lowered", "SimpleRNN", "", {"activation": None}),
        "rnn_unrolled": ("while", "SimpleRNN", "", {"unroll": True, "steps": 6, "activation": "relu"}),
    }.items():
        LAYERS[f"{name}_{variant}"] = partial(keras_case, library, form, kind, *input_names.split(), **options)
LAYERS["keras2_idle_dropout"] = partial(keras_case, tf_keras, "while", "GRU", dropout=0.2, recurrent_dropout=0.2)
LAYERS["keras2_frames_lstm_masked"] = partial(keras_case, tf_keras, "frames", "LSTM", "mask", activation="softsign")


def register(table, layers, form="frames", **options):
    def decorate(build):
        table[build.__name__] = partial(case, form, build, layers, **options)

    return decorate


def lstm(**options):
    return cells.LSTMCell(UNITS, initializer=tf.random_normal_initializer(0, 0.7, seed=1), **options)


@register(LAYERS, {"LSTM": 1})
def tf1_lengths_peepholes_from_states(x, h, c, lengths):
    return tf.nn.dynamic_rnn(lstm(use_peepholes=True, forget_bias=0.3), x, lengths, cells.LSTMStateTuple(c, h))


@register(LAYERS, {"GRU": 2})
def tf1_bigru_lengths(x, h, lengths):
    return tf.nn.bidirectional_dynamic_rnn(cells.GRUCell(UNITS), cells.GRUCell(UNITS), x, lengths, h, h)


@register(LAYERS, {"LSTM": 4})
def tf1_bidirectional_stacks_time_major(x, lengths):
    stacks = [cells.MultiRNNCell([lstm(), cells.BasicLSTMCell(5)]) for _ in range(2)]
    x = tf.transpose(x, [1, 0, 2])
    return tf.nn.bidirectional_dynamic_rnn(*stacks, x, tf.cast(lengths, tf.int64), dtype=tf.float32, time_major=True)


@register(LAYERS, {"RNN": 2})
def tf1_birnn_lengths(x, lengths):
    pair = (cells.BasicRNNCell(size, tf.nn.softsign) for size in (4, 5))
    return tf.nn.bidirectional_dynamic_rnn(*pair, x, lengths, dtype=tf.float32)


@register(LAYERS, {"GRU": 2}, steps=6)
def tf1_static_stack(x):
    stack = cells.MultiRNNCell([cells.GRUCell(WIDTH), cells.GRUCell(WIDTH)])
    outputs, states = tf.nn.static_rnn(stack, tf.unstack(x, axis=1), dtype=tf.float32)
    return outputs[2], outputs[-1], states


def weight(name, *shape):
    return tf.constant(noise(name, shape, 0.6, 0.0, np.float32))


def scan(step, x, state, *, count=None, row=lambda time: time):
    """A loop as one writes it by hand. `step` gives the output and the next state."""
    x = tf.transpose(x, [1, 0, 2])
    length = tf.shape(x)[0]
    rows = tf.TensorArray(tf.float32, length).unstack(x)

    def body(time, state, outputs):
        output, state = step(time, rows.read(row(time)), state)
        return time + 1, state, outputs.write(time, output)

    start = (0, state, tf.TensorArray(tf.float32, length, element_shape=[None, UNITS]))
    limit = length if count is None else count(length)
    _, state, outputs = tf.while_loop(lambda time, *_: time < limit, body, start)
    return outputs.stack(), state


def gru(x, h):
    """The update gate multiplies the candidate, and the kernels are stored as [outputs, inputs]."""
    inputs = tf.matmul(x, weight("w", 3 * UNITS, WIDTH), transpose_b=True) + weight("b", 3 * UNITS)
    recurrent = h @ tf.transpose(weight("r", 3 * UNITS, UNITS))
    gates = tf.sigmoid(inputs[:, UNITS:] + recurrent[:, UNITS:])
    reset, update = tf.split(gates, 2, 1)
    return (1 - update) * h + update * tf.tanh(inputs[:, :UNITS] + reset * recurrent[:, :UNITS])


def twice(h):
    return h, h


for form in ("frames", "while"):
    LAYERS[f"{form}_constants_inside"] = partial(
        case, form, lambda x, h: scan(lambda _, x, h: twice(gru(x, h)), x, h), {"GRU": 1}
    )


@register(LAYERS, {"GRU": 1}, "while")
def lengths_repeat_the_state(x, h, lengths):
    return scan(lambda time, x, h: twice(tf.where(time < lengths, gru(x, h), h)), x, h)


@register(LAYERS, {"GRU": 1})
def reads_back_the_last_row(x, h):
    """As Keras did before it was part of TensorFlow."""
    x = tf.transpose(x, [1, 0, 2])
    rows, outputs = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x), tf.TensorArray(tf.float32, tf.shape(x)[0])

    def body(time, h, outputs):
        return time + 1, (h := gru(rows.read(time), h)), outputs.write(time, h)

    time, _, outputs = tf.while_loop(lambda time, *_: time < tf.shape(x)[0], body, (0, h, outputs))
    return outputs.read(time - 1)


@register(LAYERS, {"GRU": 2})
def backward_layer_starts_from_the_forward_one(x):
    _, state = tf.nn.dynamic_rnn(cells.GRUCell(UNITS), x, dtype=tf.float32, scope="forward")
    return tf.nn.dynamic_rnn(cells.GRUCell(UNITS), tf.reverse(x, [1]), initial_state=tf.tanh(state), scope="backward")


@register(LOOKALIKES, {})
def cell_clip(x):
    return tf.nn.dynamic_rnn(lstm(cell_clip=50.0), x, dtype=tf.float32)


@register(LOOKALIKES, {"GRUCell": 1})
def inactive_clip(x, h):
    return scan(lambda _, x, h: twice(tf.clip_by_value(gru(x, h), -1e6, 1e6)), x, h)


@register(LOOKALIKES, {"GRUCell": 1}, "while")
def leaking_state(x, h):
    return scan(lambda _, x, h: (new := gru(x, h), new * 0.999), x, h)


@register(LOOKALIKES, {"GRUCell": 1}, "while")
def outputs_the_old_state(x, h):
    return scan(lambda _, x, h: (h, gru(x, h)), x, h)


@register(LOOKALIKES, {"GRUCell": 1})
def stops_at_step_100(x, h):
    return scan(lambda _, x, h: twice(gru(x, h)), x, h, count=lambda length: tf.minimum(length, 100))


@register(LOOKALIKES, {"GRUCell": 1}, "lowered")
def resets_at_step_100(x, h):
    return scan(lambda time, x, h: twice(tf.where(time < 100, gru(x, h), tf.zeros_like(h))), x, h)


@register(LOOKALIKES, {"GRUCell": 1}, "while")
def reads_every_row_twice(x, h):
    return scan(lambda _, x, h: twice(gru(x, h)), x, h, row=lambda time: time // 2)


@register(LOOKALIKES, {"GRUCell": 1})
def live_dropout(x, h):
    # The rate is only known at run time, where it is 0.
    rate = tf.reduce_sum(h * 0)
    return scan(lambda _, x, h: twice(gru(tf.nn.dropout(x, rate=rate), h)), x, h)


@register(LOOKALIKES, {"GRUCell": 1}, "while")
def padding_resets_the_state(x, h, lengths):
    return scan(lambda time, x, h: twice(tf.where(time < lengths, gru(x, h), tf.zeros_like(h))), x, h)


@register(LOOKALIKES, {"LSTMCell": 3})
def consumes_its_own_output(h, c):
    cell, x, state = lstm(), tf.tanh(h), cells.LSTMStateTuple(c, h)
    for _ in range(3):
        output, state = cell(x, state)
        x = tf.tanh(output)
    return state


def projection(x):
    return tf.nn.dynamic_rnn(lstm(num_proj=2), x, dtype=tf.float32)


def softplus(x):
    return tf.nn.dynamic_rnn(cells.GRUCell(UNITS, activation=tf.nn.softplus), x, dtype=tf.float32)


def double(x):
    return tf.nn.dynamic_rnn(lstm(), x, dtype=tf.float64)


# Layers that ONNX has no exact op for, and the reason.
BEYOND_ONNX = {
    "no exact hard_sigmoid": partial(keras_case, keras, "while", "LSTM", recurrent_activation="hard_sigmoid"),
    "no projection": partial(case, "frames", projection, {"LSTM": 1}),
    "no exact softplus": partial(case, "frames", softplus, {"GRU": 1}),
    "not compute in float64": partial(case, "frames", double, {"LSTM": 1}, dtype=np.float64),
}
