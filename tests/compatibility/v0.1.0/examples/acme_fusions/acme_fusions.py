"""Fusions for an imaginary audio accelerator. Each serves both TensorFlow and ONNX models."""

from collections.abc import Iterator

import numpy as np

from scopefuse import (
    Array,
    FusionScopesResult,
    Lowering,
    OnnxBuilder,
    Op,
    Port,
    Region,
    Scope,
    ScopeGraph,
    ScopePass,
    ScopePattern,
    Target,
    Weight,
    formula,
    hookimpl,
    lowering,
    ops,
    require,
)


@formula("Snake", around={"sin"})
def snake(x: Array, alpha: Weight, *, epsilon: float = 0.0) -> Array:
    """The periodic activation of BigVGAN and DAC."""
    return x + np.sin(alpha * x) ** 2 / (alpha + epsilon)


class GatedTanh(ScopePass):
    """WaveNet's gate, tanh(a) * sigmoid(b), where it has a scope to itself."""

    pattern = ScopePattern(ops={"tanh": 1, "sigmoid": 1, "mul": 1})
    # With a definition, every result is checked against it. Without one, results are reported as unchecked.
    ops = [Op("GatedTanh", lambda a, b: np.tanh(a) * ops.sigmoid(b))]

    def fuse(self, scope: Scope) -> FusionScopesResult:
        tanh, sigmoid, mul = map(scope.only, ("tanh", "sigmoid", "mul"))
        scope.require(set(mul.inputs) == {tanh.output, sigmoid.output}, "multiplies something else", at=mul)
        return FusionScopesResult(
            op="GatedTanh",
            nodes=[tanh.name, sigmoid.name, mul.name],
            inputs={tanh.name: [0], sigmoid.name: [1]},
            outputs={mul.name: [0]},
        )


class Cube(ScopePass):
    """x ** 3 as two multiplications, since the accelerator has no Pow."""

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        for power in graph.find("pow"):
            base, exponent = power.operands
            if exponent.facts.fill == 3:
                result = FusionScopesResult.of(Region([power], [base], power.outputs), "Cube")
                result.add_inner_node("square", "mul", 0, 0)
                result.add_inner_node("cube", "mul", "square", 0, outputs=[0])
                yield result


ACME = Target("acme", formats=["onnx"], inherits=["onnx"], raises_opset=True)


@lowering("Snake", "acme")
def snake_kernel(b: OnnxBuilder, x: Port, alpha: Port, *, epsilon: float) -> Port:
    require(x.dtype == "float32", "the kernel is float32 only")
    return b.op("Snake", x, alpha, domain="com.acme", epsilon=epsilon)


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    return [snake, GatedTanh(), Cube()]


@hookimpl
def scopefuse_targets() -> list[Target]:
    return [ACME]


@hookimpl
def scopefuse_lowerings() -> list[Lowering]:
    return [snake_kernel]
