"""What a lowering declares about its nodes, beyond the fused op's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from scopefuse.graph.core import Port
from scopefuse.graph.symbolic_dims import Size
from scopefuse.verification.input_generation import InputConstraints


@dataclass(frozen=True)
class TestVariant:
    """Sizes and input properties that select a branch which random inputs would not reach."""

    __test__ = False
    sizes: Mapping[Size, int]
    constraints: InputConstraints


@dataclass(frozen=True)
class Declarations:
    derived_inputs: Mapping[Port, Sequence[Port]] = field(default_factory=dict)
    """For some of the fused op's inputs, the tensors upstream that the emitted nodes read instead."""
    replacements: Mapping[Port, Port] = field(default_factory=dict)
    """For some tensors outside the fused op, the emitted tensor that replaces each."""
    heuristics: Sequence[Port] = ()
    """Emitted conditions that choose between equivalent branches. Tests feed them as inputs."""
    test_variants: Sequence[TestVariant] = ()
