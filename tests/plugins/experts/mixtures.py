"""Expert blocks in the forms that exporters write, at any size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from tests.zoo.onnx_builder import Graph, Value

FORMS = ("gathered", "grouped", "loop", "dense", "dense_list")
END = 2**63 - 1


def add_node(g, op, output_count, *inputs, **attributes):
    """Add a node with several outputs."""
    first = g.op(op, *inputs, **attributes)
    g.nodes[-1].output.extend(f"{first.name}_{index}" for index in range(1, output_count))
    return [Value(g, name) for name in g.nodes[-1].output]


def get_dtype_code(g):
    return helper.np_dtype_to_tensor_dtype(np.dtype(g.dtype))


def top_k(g, scores, k):
    return add_node(g, "TopK", 2, scores, [k], axis=-1)


def sum_rows(g, x):
    return g.ReduceSum(x, [-1])


def softmax_router(g, logits, k):
    """Mixtral's: float32 probabilities, renormalized."""
    scores, indices = top_k(g, g.Softmax(g.Cast(logits, to=TensorProto.FLOAT) if g.dtype == np.float16 else logits), k)
    scores = scores / sum_rows(g, scores)
    return g.Cast(scores, to=TensorProto.FLOAT16) if g.dtype == np.float16 else scores, indices


def unnormalized_router(g, logits, k):
    return top_k(g, g.Softmax(logits), k)


def late_softmax_router(g, logits, k):
    scores, indices = top_k(g, logits, k)
    return g.Softmax(scores), indices


def signed_router(g, logits, k):
    return top_k(g, logits, k)


def grouped_sigmoid_router(g, logits, k):
    """DeepSeek-V3's, for 6 experts: a selection bias, the best 2 of 3 groups, and a scale."""
    probabilities = g.Sigmoid(logits)
    groups = g.Reshape(probabilities + g.weight("selection_bias", (6,)), [-1, 3, 2])
    group_scores = g.ReduceSum(groups, [-1], keepdims=0)
    best, best_groups = top_k(g, group_scores, 2)
    mask = g.ScatterElements(group_scores * 0.0, best_groups, best * 0.0 + 1.0, axis=1)
    _, indices = top_k(g, g.Reshape(groups * g.Unsqueeze(mask, [-1]), [-1, 6]), k)
    scores = g.GatherElements(probabilities, indices, axis=1)
    return scores / (sum_rows(g, scores) + 1e-4) * 2.5, indices


def arg_max_router(g, logits, k):
    """The best expert of the logits, and that of their squares, which may be the same."""
    indices = g.Concat(*(g.ArgMax(scores, axis=-1) for scores in (logits, logits * logits)[:k]), axis=-1)
    return g.GatherElements(g.Softmax(logits), indices, axis=1), indices


def silu(g, x):
    return x * g.Sigmoid(x)


def swiglu(g, gate, up):
    return silu(g, gate) * up


def clamped_swiglu(g, gate, up):
    gate, up = g.Min(gate, 3.0), g.Clip(up, -3.0, 3.0)
    return gate * g.Sigmoid(gate * 1.702) * (up + 1.0)


def tanh_gelu(g, x):
    return x * 0.5 * (g.Tanh((x + x * x * x * 0.044715) * float(np.sqrt(2 / np.pi))) + 1.0)


@dataclass(frozen=True)
class Mixture:
    """Calling it adds a block to a `Graph`."""

    form: str = "gathered"
    router: Callable = softmax_router
    activation: Callable = swiglu
    packing: str = "halves"
    """How gate and up are stored: "halves", "interleaved" or "separate"; or "plain" for experts without a gate."""
    has_bias: bool = False
    is_output_major: bool = True
    hidden_size: int = 16
    intermediate_size: int = 24
    expert_count: int = 6
    k: int = 2
    token_shape: tuple = ("batch", "length")
    weighted_stage: str = "output"
    """For the form "dense": whether the factors multiply an expert's "input", its "hidden" tensor or its "output"."""
    filter_tokens: Callable = lambda g, selected: selected
    """For the form "loop": edits the [tokens, k] mask of an expert."""

    def __call__(self, g, x=None):
        x = x or g.input("x", [*self.token_shape, self.hidden_size])
        rows = g.Reshape(x, [-1, self.hidden_size])
        logits = rows @ g.weight("router", (self.hidden_size, self.expert_count), scale=self.hidden_size**-0.5)
        scores, indices = self.router(g, logits, self.k)
        return g.Reshape(getattr(self, f"_build_{self.form}")(g, rows, scores, indices, logits), g.Shape(x))

    def create_case(self, dtype=np.float32, opset=17):
        g = Graph(opset, dtype)
        return g.case(self(g))

    def _create_weights(self, g, name, input_size, output_size, stack_shape=()):
        shape = (output_size, input_size) if self.is_output_major else (input_size, output_size)
        bias = g.weight(f"{name}_bias", (*stack_shape, output_size)) if self.has_bias else None
        return g.weight(name, (*stack_shape, *shape), scale=input_size**-0.5), bias

    def _run_mlp(self, g, x, project):
        """`project(x, name, input_size, output_size)` applies one linear map."""
        hidden_size, size = self.hidden_size, self.intermediate_size
        if self.packing == "plain":
            hidden = self.activation(g, project(x, "up", hidden_size, size))
        elif self.packing == "separate":
            hidden = self.activation(g, *(project(x, name, hidden_size, size) for name in ("gate", "up")))
        else:
            packed = project(x, "gate_up", hidden_size, 2 * size)
            bounds = [(0, size, 1), (size, END, 1)] if self.packing == "halves" else [(0, END, 2), (1, END, 2)]
            hidden = self.activation(g, *(g.Slice(packed, [start], [end], [-1], [step]) for start, end, step in bounds))
        return project(hidden, "down", size, hidden_size)

    def _run_expert(self, g, x, expert):
        def project(x, name, *sizes):
            matrix, bias = self._create_weights(g, f"{name}_{expert}", *sizes)
            return g.Gemm(x, matrix, *filter(None, [bias]), transB=int(self.is_output_major))

        return self._run_mlp(g, x, project)

    def _sum_slots(self, g, results, scores):
        results = g.Reshape(results, [-1, self.k, self.hidden_size]) * g.Unsqueeze(scores, [-1])
        return g.ReduceSum(results, [1], keepdims=0)

    def _build_gathered(self, g, rows, scores, indices, logits):
        indices = g.Reshape(indices, [-1, 1])

        def project(x, name, *sizes):
            matrices, biases = self._create_weights(g, name, *sizes, (self.expert_count,))
            matrices, axis = g.GatherND(matrices, indices), -1 if self.is_output_major else 1
            x = g.Unsqueeze(x, [axis])
            y = g.Squeeze(matrices @ x if self.is_output_major else x @ matrices, [axis])
            return y + g.GatherND(biases, indices) if biases else y

        repeated = g.Reshape(g.Expand(g.Unsqueeze(rows, [1]), [1, self.k, 1]), [-1, self.hidden_size])
        return self._sum_slots(g, self._run_mlp(g, repeated, project), scores)

    def _build_grouped(self, g, rows, scores, indices, logits):
        indices, count = g.Reshape(indices, [-1]), self.expert_count
        sorted_indices, order = add_node(g, "TopK", 2, indices, g.Shape(indices), largest=0)
        is_before = g.LessOrEqual(g.Unsqueeze(indices, [0]), np.arange(count)[:, None])
        ends = add_node(g, "Split", count, g.ReduceSum(g.Cast(is_before, to=TensorProto.INT64), [1], keepdims=0))
        bounds = [g.constant(np.int64(0)), *(g.Squeeze(end, [0]) for end in ends)]
        ranges = [g.Range(bounds[expert], bounds[expert + 1], np.int64(1)) for expert in range(count)]

        def project(x, name, *sizes):
            matrices, biases = self._create_weights(g, name, *sizes, (count,))
            matrices = g.Transpose(matrices, perm=[0, 2, 1]) if self.is_output_major else matrices
            pairs = zip(ranges, add_node(g, "Split", count, matrices), strict=True)
            y = g.Concat(*(g.Gather(x, tokens) @ g.Squeeze(matrix, [0]) for tokens, matrix in pairs), axis=0)
            return y + g.Gather(biases, sorted_indices) if biases else y

        results = self._run_mlp(g, g.Gather(rows, order / [self.k]), project)
        results = g.ScatterND(g.Expand(0.0, g.Shape(results)), g.Unsqueeze(order, [-1]), results)
        return self._sum_slots(g, results, scores)

    def _build_loop(self, g, rows, scores, indices, logits):
        y = g.Expand(0.0, g.Shape(rows))
        # The order of the experts in the file is not that of their indices.
        for expert in np.roll(np.arange(self.expert_count), 2):
            positions = g.Transpose(g.NonZero(self.filter_tokens(g, g.Equal(indices, expert))))
            tokens = g.Slice(positions, [0], [1], [1])
            result = self._run_expert(g, g.GatherND(rows, tokens), expert)
            result = result * g.Unsqueeze(g.GatherND(scores, positions), [-1])
            y = y + g.ScatterND(g.Expand(0.0, g.Shape(rows)), tokens, result)
        return y

    def _build_dense(self, g, rows, scores, indices, logits):
        factors = g.ScatterElements(g.Expand(0.0, g.Shape(logits)), indices, scores, axis=1)
        factors = g.Unsqueeze(g.Transpose(factors), [-1])

        def project(x, name, *sizes):
            x = x * factors if (name, self.weighted_stage) == ("down", "hidden") else x
            matrices, biases = self._create_weights(g, name, *sizes, (self.expert_count,))
            y = x @ (g.Transpose(matrices, perm=[0, 2, 1]) if self.is_output_major else matrices)
            return y + g.Unsqueeze(biases, [1]) if biases else y

        rows = g.Tile(g.Unsqueeze(rows, [0]), [self.expert_count, 1, 1])
        results = self._run_mlp(g, rows * factors if self.weighted_stage == "input" else rows, project)
        return g.ReduceSum(results * factors if self.weighted_stage == "output" else results, [0], keepdims=0)

    def _build_dense_list(self, g, rows, scores, indices, logits):
        terms = []
        for expert in np.arange(self.expert_count):
            factor = sum_rows(g, scores * g.Cast(g.Equal(indices, expert), to=get_dtype_code(g)))
            terms.append(self._run_expert(g, rows, expert) * factor)
        return sum(terms[1:], terms[0])
