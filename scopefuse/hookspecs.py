"""The hooks that a plugin can implement. Register its module in the entry-point group `scopefuse`."""

from collections.abc import Iterable, Mapping

import pluggy

from scopefuse.backend.targets import Lowering, Target
from scopefuse.fusion.passes import ScopePass
from scopefuse.graph.op_schema import OpMapping

hookspec = pluggy.HookspecMarker("scopefuse")
hookimpl = pluggy.HookimplMarker("scopefuse")


@hookspec
def scopefuse_passes() -> Iterable[ScopePass]:  # type: ignore[empty-body]
    """The plugin's passes. Within a stage, the earlier one wins a tie between regions of equal size."""


@hookspec
def scopefuse_native_ops() -> Mapping[str, Mapping[str, OpMapping]]:  # type: ignore[empty-body]
    """The semantics of native ops, by format ("onnx" or "tensorflow") and op type. They replace the built-in ones."""


@hookspec
def scopefuse_lowerings() -> Iterable[Lowering]:  # type: ignore[empty-body]
    """The nodes that targets emit for fused ops. The first one that does not refuse is used."""


@hookspec
def scopefuse_targets() -> Iterable[Target]:  # type: ignore[empty-body]
    """Further values for `--target`."""
