"""Graphs that are written per architecture from onnxruntime's kernels. They are correct for right padding only."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONTRIB = "com.microsoft"


class HandBuiltGraph:
    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        self._graph = helper.make_graph([], "hand_built", [], [])

    def add_input(self, name, shape, dtype=None):
        self._graph.input.append(self._describe(name, shape, dtype))
        return name

    def add_output(self, name, shape):
        self._graph.output.append(self._describe(name, shape, None))
        return name

    def _describe(self, name, shape, dtype):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def add_node(self, op, *inputs, outputs=(None,), domain="", **attrs):
        """Return the name of the output, or a list of several. Arrays become weights, and None gets a new name."""
        prefix = f"{op}_{len(self._graph.node)}"
        inputs = [x if isinstance(x, str) else self._add_weight(x) for x in inputs]
        outputs = [f"{prefix}_{index}" if name is None else name for index, name in enumerate(outputs)]
        self._graph.node.append(helper.make_node(op, inputs, outputs, prefix, domain=domain, **attrs))
        return outputs if outputs[1:] else outputs[0]

    def _add_weight(self, array):
        name = f"weight_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def create_model(self, opset=17):
        imports = [helper.make_opsetid("", opset), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(self._graph, opset_imports=imports, ir_version=10)

    def save(self, path):
        path.with_suffix(".data").unlink(missing_ok=True)
        onnx.save(self.create_model(), path, save_as_external_data=True, location=path.with_suffix(".data").name)


def _to_array(*parameters):
    return np.concatenate([parameter.detach().numpy() for parameter in parameters])


def _pack_weights(*linear_layers):
    return _to_array(*(layer.weight for layer in linear_layers)).T


def build_llama(model):
    """The structure of onnxruntime-genai's builder: packed QKV, rotation and cache in the kernel, and skip norms."""
    config, embeddings = model.config, _to_array(model.embed_tokens.weight)
    g, epsilon = HandBuiltGraph(embeddings.dtype), config.rms_norm_eps
    tokens = g.add_input("input_ids", ["batch", "sequence"], "int64")
    mask = g.add_input("attention_mask", ["batch", "total"], "int64")
    lengths = g.add_node("ReduceSum", mask, [1], keepdims=0)
    last_keys = g.add_node("Cast", g.add_node("Sub", lengths, 1), to=TensorProto.INT32)
    total = g.add_node("Cast", g.add_node("Gather", g.add_node("Shape", mask), 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(config.max_position_embeddings), _to_array(model.rotary_emb.inv_freq))
    tables = [g.add_node("Identity", function(angles).astype(g.dtype)) for function in (np.cos, np.sin)]
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}

    def declare_cache(declare, prefix, length):
        shape = ["batch", config.num_key_value_heads, length, config.head_dim]
        return [declare(f"{prefix}.{part}", shape) for part in ("key", "value")]

    def add_skip_norm(x, skip, norm, name=None):
        op, outputs = "SkipSimplifiedLayerNormalization", (name, "", "", None)
        return g.add_node(op, x, skip, _to_array(norm.weight), outputs=outputs, domain=CONTRIB, epsilon=epsilon)[::3]

    result = g.add_output("last_hidden_state", ["batch", "sequence", config.hidden_size])
    residual = g.add_node("Gather", embeddings, tokens)
    norms = [*(layer.input_layernorm for layer in model.layers), model.norm]
    x = g.add_node("SimplifiedLayerNormalization", residual, _to_array(norms[0].weight), epsilon=epsilon, axis=-1)
    for index, (layer, next_norm) in enumerate(zip(model.layers, norms[1:], strict=True)):
        attention, mlp = layer.self_attn, layer.mlp
        past = declare_cache(g.add_input, f"past_key_values.{index}", "past")
        outputs = None, *declare_cache(g.add_output, f"present.{index}", "present")
        qkv = g.add_node("MatMul", x, _pack_weights(attention.q_proj, attention.k_proj, attention.v_proj))
        inputs = qkv, "", "", *past, last_keys, total, *tables
        x, *_ = g.add_node("GroupQueryAttention", *inputs, outputs=outputs, domain=CONTRIB, do_rotary=1, **heads)
        x = g.add_node("MatMul", x, _pack_weights(attention.o_proj))
        x, residual = add_skip_norm(x, residual, layer.post_attention_layernorm)
        gate, up = (g.add_node("MatMul", x, _pack_weights(linear)) for linear in (mlp.gate_proj, mlp.up_proj))
        x = g.add_node("Mul", g.add_node("QuickGelu", gate, domain=CONTRIB, alpha=1.0), up)
        x = g.add_node("MatMul", x, _pack_weights(mlp.down_proj))
        x, residual = add_skip_norm(x, residual, next_norm, result if next_norm is model.norm else None)
    return g


def build_bert(model):
    """The structure that onnxruntime.transformers aims at, with the projection and key lengths in the kernel."""
    config, embeddings = model.config, model.embeddings
    words, positions = _to_array(embeddings.word_embeddings.weight), _to_array(embeddings.position_embeddings.weight)
    g = HandBuiltGraph(words.dtype)
    tokens, mask = (
        g.add_node("Cast", g.add_input(name, ["batch", "sequence"], "int64"), to=TensorProto.INT32)
        for name in ("input_ids", "attention_mask")
    )
    options = {"domain": CONTRIB, "epsilon": config.layer_norm_eps}

    def add_output_projection(x, skip, module, name=None):
        weights = map(_to_array, (module.LayerNorm.weight, module.LayerNorm.bias, module.dense.bias))
        x = g.add_node("MatMul", x, _pack_weights(module.dense))
        return g.add_node("SkipLayerNormalization", x, skip, *weights, outputs=[name], **options)

    # Every token is of segment 0.
    positions = positions + _to_array(embeddings.token_type_embeddings.weight)[0]
    affine = map(_to_array, (embeddings.LayerNorm.weight, embeddings.LayerNorm.bias))
    inputs = tokens, "", words, positions, "", *affine, mask
    x, lengths = g.add_node("EmbedLayerNormalization", *inputs, outputs=(None, None), **options)
    result = g.add_output("last_hidden_state", ["batch", "sequence", config.hidden_size])
    for layer in model.encoder.layer:
        qkv, dense = (
            [getattr(layer.attention.self, name) for name in ("query", "key", "value")],
            layer.intermediate.dense,
        )
        inputs = x, _pack_weights(*qkv), _to_array(*(linear.bias for linear in qkv)), lengths
        context = g.add_node("Attention", *inputs, domain=CONTRIB, num_heads=config.num_attention_heads)
        x = add_output_projection(context, x, layer.attention.output)
        inner = g.add_node("MatMul", x, _pack_weights(dense))
        inner = g.add_node("BiasGelu", inner, _to_array(dense.bias), domain=CONTRIB)
        x = add_output_projection(inner, x, layer.output, result if layer is model.encoder.layer[-1] else None)
    return g


BUILDERS = {"llama": build_llama, "bert": build_bert}
