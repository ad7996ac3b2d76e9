"""What a runtime can run, as data that a target declares."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from scopefuse.graph.core import Node


@dataclass(frozen=True)
class KernelLimit:
    """From opset `since` on, an op fails or is slower than before."""

    op: str
    """`Op`, or `domain.Op` outside the standard domain."""
    since: int
    reason: str
    """Completes a sentence that starts with the runtime's name."""
    is_fatal: bool = True
    """Whether the model fails to load. If it is only slower, an explicit `--opset` overrides the limit."""
    applies_to: Callable[[Node], bool] = lambda node: True


@dataclass(frozen=True)
class RuntimeProfile:
    name: str
    max_opset: int | None = None
    limits: Sequence[KernelLimit] = ()
    find_min_version: Callable[[int, Iterable[Node]], str] | None = None
    """From a model's opset and nodes to the oldest release of the runtime that runs it."""
    kernel_dtypes: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The data types that an op's kernel takes, by `Op` or `domain.Op`. An op that is not listed takes all."""
    provider: str = ""
    """The execution provider that `--tune` times on, if it is not the CPU."""

    def has_kernel(self, op: str, dtype: str | None) -> bool:
        return op not in self.kernel_dtypes or dtype in self.kernel_dtypes[op]
