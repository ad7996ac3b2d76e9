"""Targets and their lowerings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from scopefuse.backend.runtime_profile import RuntimeProfile
from scopefuse.backend.support import SupportedOp
from scopefuse.errors import Refusal
from scopefuse.graph.core import Port
from scopefuse.graph.traversal import breadth_first

type Emitter = Callable[..., Port | Sequence[Port]]


@dataclass(frozen=True)
class Target:
    name: str
    formats: Collection[str] = ("onnx", "tensorflow")
    inherits: Sequence[str] = ()
    """Targets whose lowerings apply where this one's own do not, and theirs in turn."""
    fallback: Literal["function", "custom", "inline"] = "function"
    """What a fused node becomes when no lowering applies.

    Under "inline" it is its original nodes, unless the user named it or its type has no lowering: then a function.
    """
    raises_opset: bool = False
    """Whether a lowering may require a newer ONNX opset than the model has."""
    profiles: Sequence[RuntimeProfile] | None = None
    """The runtimes that must run the output. By default, those of the nearest inherited target that has any."""
    enables: Collection[str] = ()
    """The passes and plugins that run for this target and its descendants as if given to `--enable`."""
    supports: Sequence[SupportedOp | str] | None = None
    """The fused nodes that get a lowering or the fallback; any other stays as its original nodes.

    By default, those of the nearest inherited target that declares any, or else all.
    """
    validation: Sequence[Literal["checker", "session"]] = ()
    """Whether `convert` runs ONNX's checker on its output, and whether it loads it in a session."""
    simplifies: bool | None = None
    """The default of `--simplify`. By default, that of the nearest inherited target that states one, or else off."""


TARGETS = (
    Target("onnx", formats=("onnx",), fallback="inline", raises_opset=True, validation=("checker", "session")),
    Target("function", validation=("checker", "session")),
    Target("custom", fallback="custom", validation=("checker", "session")),
)


def resolve_inheritance(target: Target, targets: Mapping[str, Target]) -> Target:
    """Return `target` with all of its ancestors in `inherits`, the nearest first, and with the inherited fields."""
    names = list(breadth_first([target.name], lambda name: targets[name].inherits if name in targets else ()))
    lineage = [targets[name] for name in names if name in targets]
    profiles = next((each.profiles for each in lineage if each.profiles is not None), ())
    supports = next((each.supports for each in lineage if each.supports is not None), None)
    simplifies = next((each.simplifies for each in lineage if each.simplifies is not None), False)
    return replace(target, inherits=names[1:], profiles=profiles, supports=supports, simplifies=simplifies)


@dataclass(frozen=True)
class Lowering:
    op: str
    target: str
    emit: Emitter
    plugin: str = ""
    always_refuses: bool = False
    allow_unchecked: bool = False
    """Whether it also applies to results that have no definition, and so were not numerically verified."""

    @staticmethod
    def unsupported(op: str, target: str, reason: str) -> Lowering:
        """Declare that `target` has no exact form of a fused type. The report gives `reason`."""

        def refuse(*_: object, **__: object) -> Port:
            raise Refusal(reason)

        return Lowering(op, target, refuse, always_refuses=True)

    def __call__(self, *arguments: object, **attrs: object) -> Any:
        return self.emit(*arguments, **attrs)


def lowering(op: str, target: str, *, allow_unchecked: bool = False) -> Callable[[Emitter], Lowering]:
    """Declare the nodes that `target` emits for a fused type.

    The function takes a builder, then the op's inputs and attributes, and returns the new output ports. It raises
    `Refusal` where its nodes would not be exact; the next lowering, or the target's fallback, is then used.
    With `allow_unchecked`, it also gets results without a definition, with the inputs that a custom node would have.
    """
    return lambda emit: Lowering(op, target, emit, allow_unchecked=allow_unchecked)
