"""A tiny builder of ONNX models, and the blocks that several of them share."""

from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .case import Case
from .data import RUNS, SEQUENCE, make_feeds, noise


def _operator(op, swap=False):
    return lambda a, b: a.graph.op(op, *((b, a) if swap else (a, b)))


class Value:
    """A tensor's name, with arithmetic that adds nodes to its graph."""

    def __init__(self, graph, name):
        self.graph, self.name = graph, name

    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __pow__, __matmul__ = _operator("Div"), _operator("Pow"), _operator("MatMul")


class Graph:
    """`g.Sqrt(x)` adds a node in the current scope. Floats, lists of ints and arrays become Constant nodes."""

    def __init__(self, opset=17, dtype=np.float32):
        self.opset, self.dtype = opset, dtype
        self.nodes, self.weights, self.inputs = [], {}, {}
        self.path, self.names, self.body = "", set(), ""

    def __getattr__(self, op):
        return lambda *inputs, **attributes: self.op(op, *inputs, **attributes)

    def op(self, op, *inputs, name=None, **attributes):
        inputs = [value if isinstance(value, Value) else self.constant(value) for value in inputs]
        count = 0
        while name is None or name in self.names:
            name, count = f"{self.path}/{op}" + (f"_{count}" if count else ""), count + 1
        self.names.add(name)
        output = f"{self.body}{name}_output_0"
        self.nodes.append(helper.make_node(op, [value.name for value in inputs], [output], name, **attributes))
        return Value(self, output)

    def constant(self, value):
        return self.Constant(
            value=numpy_helper.from_array(np.asarray(value, self.dtype if type(value) is float else None))
        )

    def input(self, name="x", shape=SEQUENCE, dtype=None):
        self.inputs[name] = (shape, np.dtype(dtype or self.dtype))
        return Value(self, name)

    def weight(self, name, shape, mean=0.0, scale=0.3):
        name = f"{self.path}/{name}"[1:].replace("/", ".")
        self.weights[name] = noise(name, shape, scale, mean, self.dtype)
        return Value(self, name)

    @contextmanager
    def scope(self, name):
        outer, self.path = self.path, f"{self.path}/{name}"
        yield
        self.path = outer

    def subgraph(self, name, build, **inputs):
        """A body that may capture outer values. `build` maps its inputs to (value, type) pairs; names start afresh."""
        outer = self.nodes, self.names, self.body
        self.nodes, self.names, self.body = [], set(), name
        outputs = [_info(value.name, *kind) for value, kind in build(*(Value(self, key) for key in inputs))]
        body = helper.make_graph(self.nodes, name, [_info(key, *kind) for key, kind in inputs.items()], outputs)
        self.nodes, self.names, self.body = outer
        return body

    def case(self, outputs, layers=(), *, never=(), atol=1e-4, runs=RUNS, feeds=None):
        """Finish the model. `outputs` is one value, which is named `y`, or a dict of them by name."""
        outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
        renamed = {value.name: name for name, value in outputs.items()}
        for names in (side for node in self.nodes for side in (node.input, node.output)):
            names[:] = [renamed.get(name, name) for name in names]
        inputs = [_info(name, *kind) for name, kind in self.inputs.items()]
        weights = [numpy_helper.from_array(value, name) for name, value in self.weights.items()]
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        graph = helper.make_graph(self.nodes, "main", inputs, [], weights)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        inferred = {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        for name in outputs:  # an output that inference cannot reach is like the first input
            known = name in inferred and inferred[name].tensor_type.HasField("shape")
            model.graph.output.append(helper.make_value_info(name, inferred[name] if known else inputs[0].type))
        return Case(model, feeds or make_feeds(self.inputs, runs), list(outputs), dict(layers), never, atol)


def _info(name, shape, dtype):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def affine(g, shape=(16,)):
    return g.weight("weight", shape, 1.0), g.weight("bias", shape)


def layer_norm(g, x, name="ln", *, epsilon=1e-5, axis=-1, keepdims=1, weights=None, inner=None):
    """A LayerNorm as TorchScript writes it. The dict `inner` receives its mean and its centered input."""
    with g.scope(name):
        scale, bias = weights or affine(g)
        mean = g.ReduceMean(x, axes=[axis], keepdims=keepdims)
        centered = x - mean
        if inner is not None:
            inner.update(mean=mean, centered=centered)
        return centered / g.Sqrt(g.ReduceMean(centered**2.0, axes=[axis], keepdims=keepdims) + epsilon) * scale + bias


def gelu(g, x, name="act"):
    with g.scope(name):
        return x * (g.Erf(x / 2**0.5) + 1.0) * 0.5


def attention(g, x, masking=lambda scores: scores, axis=-1):
    """Two heads of self-attention. Returns the result and the probabilities."""

    def heads(name, perm):
        with g.scope(name):
            projected = x @ g.weight("weight", (16, 16))
        return g.Transpose(g.Reshape(projected, [0, 0, 2, 8]), perm=perm)

    with g.scope("attention"):
        q, k, v = heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]), heads("value", [0, 2, 1, 3])
        probabilities = g.Softmax(masking(q @ k / 8**0.5), axis=axis)
        return g.Reshape(g.Transpose(probabilities @ v, perm=[0, 2, 1, 3]), [0, 0, 16]), probabilities
