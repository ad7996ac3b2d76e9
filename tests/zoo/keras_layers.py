"""Real Keras 3 and tf-keras 2 layers, traced and frozen."""

import functools

import numpy as np

from .case import Case, Registry
from .data import IMAGE, SEQUENCE, make_feeds, noise
from .libraries import freezing, keras, tf, tf_keras
from .tf_builder import unknown

keras3, keras2 = Registry("keras3"), Registry("keras2")
MEMORY = ("batch", "memory", 16)
SCALES = ("gamma", "gamma:0", "scale")
BOTH = ((keras3, keras), (keras2, tf_keras))
ONLY_3, ONLY_2 = BOTH[:1], BOTH[1:]


def keras_case(layers, versions=BOTH, **shapes):
    """Register a function of (library, *inputs) that returns a functional model's output, once per version."""

    def decorate(body):
        for registry, library in versions:
            registry(functools.wraps(body)(functools.partial(freeze, library, body, shapes or {"x": SEQUENCE}, layers)))
        return body

    return decorate


def freeze(library, body, shapes, layers):
    types = {name: "bool" if "mask" in name else "float32" for name in shapes}
    # This restarts the numbering of layer names. Keras 3 would also run a full garbage collection, for over a second.
    library.backend.clear_session(**({"free_memory": False} if library is keras else {}))
    inputs = [library.Input(unknown(shape[1:]), dtype=types[name], name=name) for name, shape in shapes.items()]
    model = library.Model(inputs, body(library, *inputs), name="model")
    for index, variable in enumerate(model.weights):
        mean = 2.0 if "variance" in variable.name else 1.0 if variable.name.endswith(SCALES) else 0.0
        variable.assign(noise(str(index), list(variable.shape), 0.3, mean))
    specs = [tf.TensorSpec(unknown(shape), types[name], name) for name, shape in shapes.items()]
    traced = tf.function(lambda *args: model(list(args), training=False), autograph=False)
    frozen = freezing.convert_variables_to_constants_v2(traced.get_concrete_function(*specs))
    feeds = make_feeds({f"{name}:0": (shape, np.dtype(types[name])) for name, shape in shapes.items()})
    return Case(frozen.graph.as_graph_def(), feeds, [tensor.name for tensor in frozen.outputs], dict(layers))


@keras_case({"LayerNorm": 1})
def layer_norm(k, x):
    """With this epsilon tf-keras 2 goes through FusedBatchNormV3."""
    return k.layers.LayerNormalization(epsilon=1e-3)(x)


@keras_case({"LayerNorm": 1}, ONLY_2)
def layer_norm_small_epsilon(k, x):
    """With this epsilon it goes through moments."""
    return k.layers.LayerNormalization(epsilon=1e-6)(x)


@keras_case({"LayerNorm": 1}, x=IMAGE)
def layer_norm_two_axes_no_bias(k, x):
    return k.layers.LayerNormalization(axis=[2, 3], center=False, epsilon=1e-6)(x)


@keras_case({"RMSNorm": 1}, ONLY_3)
def rms_norm(k, x):
    return k.layers.RMSNormalization(epsilon=1e-5)(x)


@keras_case({"InstanceNorm": 1}, x=IMAGE)
def instance_norm(k, x):
    """Keras implements it as one group per channel."""
    return k.layers.GroupNormalization(groups=-1)(x)


@keras_case({"GroupNorm": 1}, x=IMAGE)
def group_norm(k, x):
    return k.layers.GroupNormalization(groups=3)(x)


@keras_case({"BatchNorm": 1})
def batch_norm(k, x):
    return k.layers.BatchNormalization()(x)


@keras_case({"L2Norm": 1})
def l2_norm(k, x):
    return k.layers.UnitNormalization()(x)


@keras_case({"Gelu": 1})
def gelu_erf(k, x):
    return k.layers.Dense(24, activation="gelu")(x)


@keras_case({"Gelu": 1})
def gelu_tanh(k, x):
    return k.layers.Activation(lambda x: k.activations.gelu(x, approximate=True))(x)


@keras_case({"Silu": 1})
def silu(k, x):
    return k.layers.Activation("swish")(x)


@keras_case({"HardSwish": 1}, ONLY_3)
def hard_swish(k, x):
    return k.layers.Activation("hard_swish")(x)


@keras_case({"HardSwish": 1})
def hard_swish_across_layers(k, x):
    return k.layers.Multiply()([x, k.layers.ReLU(6.0)(x + 3.0) * (1.0 / 6.0)])


@keras_case({"Mish": 1})
def mish(k, x):
    return k.layers.Activation("mish")(x)


@keras_case({"Attention": 1})
def self_attention(k, x):
    return k.layers.MultiHeadAttention(num_heads=4, key_dim=8)(x, x)


@keras_case({"Attention": 1})
def causal_attention(k, x):
    return k.layers.MultiHeadAttention(num_heads=4, key_dim=8)(x, x, use_causal_mask=True)


@keras_case({"Attention": 1}, x=SEQUENCE, memory=MEMORY, mask=MEMORY[:2])
def cross_attention(k, x, memory, mask):
    return k.layers.MultiHeadAttention(num_heads=4, key_dim=8, value_dim=12)(x, memory, attention_mask=mask[:, None])


@keras_case({"Attention": 1}, ONLY_3, x=SEQUENCE, mask=SEQUENCE[:2])
def grouped_attention(k, x, mask):
    layer = k.layers.GroupQueryAttention(head_dim=8, num_query_heads=6, num_key_value_heads=2)
    return layer(x, x, attention_mask=mask[:, None], use_causal_mask=True)
