"""Choosing the opset of the output: as high as lowerings need, if every node keeps a kernel that is as fast."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from scopefuse.backend.runtime_profile import KernelLimit, RuntimeProfile
from scopefuse.errors import ModelError, Refusal
from scopefuse.formats.onnx.signatures import NEWEST_KNOWN_OPSET, is_standard
from scopefuse.fusion.model import with_bodies
from scopefuse.graph.core import Node


class OpsetPolicy:
    """Until `choose` is called, a new node may need any opset that the existing nodes can be raised to."""

    def __init__(self, source_opset: int, profiles: Sequence[RuntimeProfile] = ()) -> None:
        self.min_opset = self.max_opset = source_opset
        """The bounds of the opset that will be written."""
        self._source_opset = source_opset
        self._chosen_opset = source_opset
        self._profiles = profiles
        self.has_runtime = False
        """Whether some profile's runtime loads the source opset. One that does not sets no limit."""
        self._limits: dict[str, list[tuple[str, KernelLimit]]] = defaultdict(list)
        for profile in (each for each in profiles if source_opset <= (each.max_opset or source_opset)):
            self.has_runtime = True
            for limit in profile.limits:
                self._limits[limit.op].append((profile.name, limit))
        self._blocker = ""
        self._is_chosen = True

    @property
    def is_open(self) -> bool:
        return not self._is_chosen

    @property
    def expected_opset(self) -> int:
        """The opset that is written anyway: the requested one, or the one that `choose` has found worthwhile."""
        return max(self.min_opset, self._chosen_opset)

    def allow_raising(
        self, nodes: Iterable[Node], get_node_max_opset: Callable[[Node], int], requested: int | None
    ) -> None:
        """Find how far `nodes` can be raised. With a `requested` opset, that one is written or it is an error."""
        if requested is not None and requested < self._source_opset:
            raise ModelError(f"the model has opset {self._source_opset}, which cannot be lowered to {requested}")
        bounds = [(p.max_opset, f"{p.name} loads no opset above {p.max_opset}") for p in self._profiles if p.max_opset]
        bounds.append((NEWEST_KNOWN_OPSET, f"no opset above {NEWEST_KNOWN_OPSET} is known"))
        for node in filter(lambda node: is_standard(node.native), nodes):
            if (opset := get_node_max_opset(node)) < NEWEST_KNOWN_OPSET:
                bounds.append((opset, f"{node.type} {node.name} cannot be raised past opset {opset}"))
            for runtime, limit in self._find_limits(node):
                if limit.since > node.version and (limit.is_fatal or requested is None):
                    bounds.append((limit.since - 1, f"from opset {limit.since}, {runtime} {limit.reason}"))
        highest, self._blocker = min(bounds, key=lambda bound: bound[0])
        self.max_opset, self._is_chosen = max(highest, self._source_opset), requested is not None
        if requested is not None:
            if requested > self.max_opset:
                raise ModelError(f"opset {requested} is out of reach: {self._blocker}")
            self.min_opset, self.max_opset, self._blocker = requested, requested, ""

    def forbid_raising(self, reason: str) -> None:
        if self.min_opset > self._source_opset:
            raise ModelError(f"opset {self.min_opset} is out of reach: {reason}")
        self.max_opset, self._blocker, self._is_chosen = self._source_opset, reason, True

    def choose(self, candidates: Iterable[tuple[list[Node], int]]) -> None:
        """Keep the range of opsets in which the `candidates`, sets of new nodes, have the greatest total weight."""
        ranges = []
        for outer_nodes, weight in candidates:
            bodies = with_bodies([body for node in outer_nodes for body in node.bodies])
            nodes = [*outer_nodes, *(node for body in bodies for node in body if node.inputs)]
            bounds = [(limit.since - 1, runtime, limit) for node in nodes for runtime, limit in self._find_limits(node)]
            low = max((node.version for node in nodes), default=0)
            high, reason = min(
                ((h, f"from opset {h + 1}, {r} {x.reason}") for h, r, x in bounds), default=(self.max_opset, "")
            )
            ranges.append((max(low, self.min_opset), high, reason, weight))

        def sum_weights(opset: int) -> int:
            return sum(weight for low, high, _, weight in ranges if low <= opset <= high)

        best = max(sorted({low for low, *_ in ranges}), key=sum_weights, default=self.min_opset)
        self._chosen_opset = best
        for low, high, reason, _ in ranges:
            if low <= best <= high < self.max_opset:
                self.max_opset, self._blocker = high, reason
        self._is_chosen = True

    def has_kernel(self, op: str, dtype: str | None) -> bool:
        return all(profile.has_kernel(op, dtype) for profile in self._profiles)

    def check_node(self, node: Node) -> None:
        """Refuse a new node that needs another opset, or has no fast kernel in the one to be written."""
        self._check_dtype(node)
        highest = self.max_opset if self._is_chosen else max(self.min_opset, node.version)
        for runtime, limit in self._find_limits(node):
            if limit.since <= highest:
                condition = f"from opset {limit.since}, " if limit.since > 1 else ""
                raise Refusal(f"{condition}{runtime} {limit.reason}", near=False)
        if node.version > self.max_opset:
            reason = f"{node.type} needs opset {node.version}"
            if self._blocker:
                raise Refusal(f"{reason}, but {self._blocker}")
            raise Refusal(reason, hint=f"raise it with --opset {node.version}")

    def _check_dtype(self, node: Node) -> None:
        """The data is the first output, or the first input of an op that returns indices or booleans."""
        op = _get_qualified_type(node)
        for profile in self._profiles:
            # Runtimes fold arithmetic on constants, and do that on sizes on the host.
            if op in profile.kernel_dtypes and not node.output.facts.known:
                dtypes = [port.dtype for port in (node.output, *node.operands[:1]) if port.dtype]
                if dtypes and not any(profile.has_kernel(op, dtype) for dtype in dtypes):
                    raise Refusal(f"{profile.name} has no {dtypes[0]} kernel for {node.type}")

    def _find_limits(self, node: Node) -> Iterator[tuple[str, KernelLimit]]:
        return (entry for entry in self._limits.get(_get_qualified_type(node), ()) if entry[1].applies_to(node))


def _get_qualified_type(node: Node) -> str:
    return node.type if node.native is None or is_standard(node.native) else f"{node.native.domain}.{node.type}"
