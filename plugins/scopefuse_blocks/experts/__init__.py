"""Mixtures of experts. Everything else in this package is imported only for a model that has a selection."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from scopefuse import FusionScopesResult, Lowering, Op, ScopeGraph, ScopePass, hookimpl


def _import_lazily(module: str, name: str) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> object:
        return getattr(import_module(f"{__name__}.{module}"), name)(*args, **kwargs)

    call.__name__ = name
    return call


MOE = Op(
    "MoE",
    _import_lazily("definition", "evaluate_experts"),
    lambda x, *_, **__: x,
    check=_import_lazily("trials", "check_experts"),
    shrink=_import_lazily("shrinking", "shrink_experts"),
)


class MixtureOfExperts(ScopePass):
    """The experts of a mixture, from a router's indices and scores to the weighted sum."""

    name = "moe"
    # Activations are single nodes by then, and no gated unit or MLP has taken a part of an expert.
    stage = 1
    overridable = True
    ops = (MOE,)

    def run(self, graph: ScopeGraph) -> Iterator[FusionScopesResult]:
        recognize_experts = _import_lazily("recognition", "recognize_experts")
        for selection in graph.find("top_k", "arg_reduction"):
            is_used = any(consumer.outputs for consumer in selection.consumers)
            if is_used and (shape := selection.operands[0].facts.shape) and isinstance(shape[-1], int):
                with graph.attempt(selection):
                    yield from recognize_experts(selection, graph)


@hookimpl
def scopefuse_passes() -> list[ScopePass]:
    return [MixtureOfExperts()]


@hookimpl
def scopefuse_lowerings() -> list[Lowering]:
    sorted_tokens = _import_lazily("sorted_tokens", "lower_to_sorted_tokens")
    kernel = _import_lazily("kernel", "lower_to_kernel")
    # The CPU kernel packs a matrix anew for each product, so it is the faster form only where the other one refuses.
    orders = {"onnx": [sorted_tokens], "onnxruntime": [sorted_tokens, kernel], "onnxruntime-cuda": [kernel]}
    return [Lowering(MOE.name, target, emit) for target, emitters in orders.items() for emit in emitters]
