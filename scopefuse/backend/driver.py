"""The one lowering step: every fused node becomes verified native nodes, or else the target's fallback."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from scopefuse.backend import recomputation, replacement
from scopefuse.backend.builder import Builder, InsertionPoint
from scopefuse.backend.choices import ORIGINAL, select_lowerings
from scopefuse.backend.functions import add_private_sizes, find_varying_constants, outline_region
from scopefuse.backend.support import explain_unsupported
from scopefuse.backend.targets import Lowering, Target
from scopefuse.errors import PluginError, Refusal, require
from scopefuse.fusion.fused_node import FusedNode, Fusion
from scopefuse.fusion.legality import find_frame_constants
from scopefuse.fusion.model import Model
from scopefuse.fusion.replacement_graph import ReplacementGraph
from scopefuse.fusion.result import InnerNode
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.families import classify_value
from scopefuse.graph.frames import Frames
from scopefuse.graph.op_schema import Attributes, Op
from scopefuse.graph.region import Region
from scopefuse.graph.symbolic_dims import Shape
from scopefuse.graph.tensor_info import MANTISSA_BITS, TensorInfo
from scopefuse.graph.traversal import breadth_first, depth_first, producers
from scopefuse.verification.families import VerifiedFamilies
from scopefuse.verification.input_generation import generate_random_values
from scopefuse.verification.lowerings import compute_structure_key, find_emitted_region, verify_lowering


class _InexactLowering(Refusal):
    """The verifier rejected what a lowering emitted."""


class LoweringDriver:
    def __init__(
        self, model: Model, target: Target, lowerings: Iterable[Lowering], choices: Mapping[str, str] = {}
    ) -> None:
        """`choices` has, by the name of a result, the name of the only lowering to try for it."""
        self._model = model
        self._choices = choices
        self._target = target
        self._lowerings = index_lowerings(target, lowerings)
        self._verdicts: dict[Hashable, str | Refusal] = {}
        self._families: dict[Op, VerifiedFamilies] = {}
        self._frames: Frames | None = None
        self._varying_constants: set[Port] = set()
        self._recomputed: set[Fusion] = set()

    def run(self, graphs: Iterable[Graph]) -> None:
        work = [(graph, [node for node in graph.sorted() if isinstance(node, FusedNode)]) for graph in graphs]
        unchecked = (node for _, nodes in work for node in nodes if not node.fusion.checked)
        self._varying_constants = find_varying_constants(unchecked)
        if self._model.has_open_opset:
            self._model.choose_opset(self._list_candidates([node for _, nodes in work for node in nodes]))
        for graph, nodes in work:
            if nodes:
                builder, self._frames = self._create_builder(graph), Frames(graph)
                for node in nodes:
                    self._lower(builder, node)
                for node in nodes:
                    replacement.merge_shared_members(graph, node.originals)
                graph.restore_order()

    def _create_builder(self, graph: Graph) -> Builder:
        builder = self._model.builder(graph)
        builder.lowerings = self._lowerings
        return builder

    def _explain_unsupported(self, node: FusedNode) -> str:
        if self._target.supports is None:
            return ""
        subject = explain_unsupported(self._target.supports, node, *node.signature)
        return subject and f"target {self._target.name} does not support {subject}"

    def _list_candidates(self, nodes: Iterable[Node], repeat_count: int = 1) -> Iterable[tuple[list[Node], int]]:
        """Yield the nodes that each kind of fused node would emit, with the number of members that they replace."""
        kinds: dict[Hashable, list[FusedNode]] = defaultdict(list)
        for node in nodes:
            if isinstance(node, FusedNode):
                fusion = node.fusion
                is_refused = self._explain_unsupported(node) or recomputation.explain_shared_tensors(node)
                is_lowered = fusion.checked and node.type in self._lowerings and not is_refused
                inner_types = tuple(child.result.op for child in fusion.children)
                attributes = tuple((name, classify_value(value)) for name, value in node.attributes.items())
                kinds[is_lowered, node.type, attributes, fusion.precision, inner_types].append(node)
        for (is_lowered, *_), (first, *others) in kinds.items():  # type: ignore[misc]
            count = repeat_count * (1 + len(others))
            for node in (first, *others[-1:]) if is_lowered else ():
                builder, (inputs, outputs) = self._create_builder(node.graph), node.signature
                site = InsertionPoint(node.name, [port.facts for port in outputs], node.fusion.precision)
                with suppress(Refusal), builder.attempt(site):
                    builder.lower(node.type, *inputs, **node.attributes)
                    yield builder.created, _count_original_nodes(node.fusion) * count
                    builder.roll_back()
                    break
            else:
                if first.fusion.children and self._target.fallback != "custom":
                    first.graph.resume(first.body)
                    yield from self._list_candidates(first.body, count)
                    first.graph.suspend(first.body)

    def _lower(self, builder: Builder, fused: FusedNode) -> list[Node]:
        """Return the nodes that have taken the place of `fused`."""
        fusion, outputs = fused.fusion, list(fused.outputs)
        assert self._frames is not None
        context = self._frames.get_context(fused)
        copies = list(dict.fromkeys(port.node for port in fused.originals))
        if reason := self._explain_unsupported(fused):
            fusion.is_supported, fusion.note = False, reason
        elif fused.type in self._lowerings and (reason := recomputation.explain_shared_tensors(fused)):
            self._recomputed.add(fusion)
            fusion.note = reason
        region = fused.expand()
        site = self._create_insertion_point(fusion, region, context)
        # A layer that stays inline keeps its exact nodes, which a runtime's own fusions may depend on.
        may_be_replaced = bool(fused.originals) and self._may_be_replaced(builder, fusion, region, site)
        if contraction := may_be_replaced and recomputation.release_retained_members(builder, fused, site):
            self._recomputed.add(fusion)
            fusion.note = f"{contraction.name} is also needed outside the layer, so no kernel can replace it"
            region = recomputation.rejoin_retained_members(builder, fused, region)
            outputs = [*region.outputs, *region.extra_live_outs]
        if contraction and not recomputation.can_expose_inner_tensors(region, self._frames):
            fusion.became = "inline"
            nodes = list(self._lower_members(builder, region, outputs).members)
        else:
            nodes = self._replace(builder, fusion, region, outputs, site)
        replacement.merge_copies(builder, fused.originals, copies)
        if self._frames:
            self._frames.adopt(nodes, context)
        nodes = [node for node in nodes if node in builder.graph]
        fusion.emitted = [node for node in nodes if node not in region.members]
        return nodes

    def _may_be_replaced(self, builder: Builder, fusion: Fusion, region: Region, site: InsertionPoint) -> bool:
        """Return False if the fallback is to stay inline and every lowering refuses. The graph does not change."""
        if self._get_fallback(fusion) != "inline" or fusion.result.inner_nodes:
            return True
        for lowering in self._get_lowerings(fusion).values():
            with suppress(Refusal), builder.attempt(site):
                builder.run_lowering(lowering, region.inputs, fusion.result.attrs)
                builder.roll_back()
                return True
        return False

    def _create_insertion_point(self, fusion: Fusion, region: Region, context: frozenset[Hashable]) -> InsertionPoint:
        frame_input = None
        if context and (frames := self._frames):
            constants = find_frame_constants(region)
            candidates = (port for port in region.live_ins if port.node not in constants)
            frame_input = next((port for port in candidates if frames.get_context(port) == context), None)
        infos = [port.facts for port in region.outputs]
        last = region.outputs[0].node
        return InsertionPoint(fusion.result.name, infos, fusion.precision, last, frame_input, region.members)

    def _replace(
        self, builder: Builder, fusion: Fusion, region: Region, outputs: list[Port], site: InsertionPoint
    ) -> list[Node]:
        """Replace an expanded region. `outputs` are the fused type's, and then the other tensors read outside."""
        if not self._try_lowerings(builder, fusion, region, outputs, site):
            fallback = self._get_fallback(fusion)
            if fallback != "custom":
                region = self._lower_members(builder, region, outputs)
            if fallback == "function" and fusion.children:
                region = add_private_sizes(builder, fusion, region)
            fusion.became = "inline"
            try:
                with builder.attempt(replace(site, template_node=region.outputs[0].node)):
                    self._fall_back(builder, fusion, region, outputs, fallback)
                fusion.became = fallback
            except Refusal as refusal:
                fusion.note = refusal.reason
        if fusion.became not in ("inline", "function"):
            tensors = [port for node in region.members if node in builder.graph for port in node.outputs]
            with suppress(Refusal):
                replacement.reroute_shape_consumers(builder, region, tensors)
        created = builder.created
        return [*created, *self._lower_members(builder, region, outputs).members]

    def _get_lowerings(self, fusion: Fusion) -> Mapping[str, Lowering]:
        if not fusion.is_supported or fusion in self._recomputed:
            return {}
        name = fusion.result.name
        if (choice := self._choices.get(name)) == ORIGINAL:
            fusion.note = "its original nodes were chosen"
        return select_lowerings(self._lowerings.get(fusion.result.op, ()), choice, name)

    def _get_fallback(self, fusion: Fusion) -> str:
        if not fusion.is_supported:
            return "function" if fusion.is_requested else "inline"
        is_known = fusion.checked and fusion.result.op in self._lowerings
        if self._target.fallback == "inline" and (fusion.is_requested or not is_known):
            return "function"
        return self._target.fallback

    def _fall_back(self, builder: Builder, fusion: Fusion, region: Region, outputs: list[Port], fallback: str) -> None:
        if fallback == "function":
            outline_region(builder, fusion, region, outputs, self._varying_constants)
        elif fallback == "custom" and fusion.result.inner_nodes:
            replacement.replace_region(builder, region, region.outputs, self._emit_inner_nodes(builder, fusion, region))
        elif fallback == "custom":
            replacement.lower_to_custom_op(builder, fusion, region, outputs)

    def _lower_members(self, builder: Builder, region: Region, outputs: Sequence[Port]) -> Region:
        """Lower the fused nodes among the members that are still in the graph, and return the region that results."""
        members = dict.fromkeys(node for node in region.members if node in builder.graph)
        inner_nodes = [node for node in members if isinstance(node, FusedNode)]
        if not inner_nodes:
            return Region(members, region.inputs, region.outputs)
        new_nodes = {new for node in inner_nodes if node in builder.graph for new in self._lower(builder, node)}
        members = dict.fromkeys(node for node in members if node in builder.graph)
        roots = [*members, *(port.node for port in outputs)]
        inside = breadth_first(roots, producers, enter=lambda n: n in members or (n in new_nodes and not n.is_constant))
        return Region(depth_first(inside, producers, enter=inside.__contains__), region.inputs, region.outputs)

    def _try_lowerings(
        self, builder: Builder, fusion: Fusion, region: Region, outputs: list[Port], site: InsertionPoint
    ) -> bool:
        candidates: list[tuple[str, Lowering | None]] = [*self._get_lowerings(fusion).items()]
        if fusion.result.inner_nodes:
            candidates = [("", None)] if self._lowerings and fusion.is_supported else []
        inexact_note = ""
        for index, (name, lowering) in enumerate(candidates):
            try:
                with builder.attempt(site):
                    if fusion.checked:
                        self._lower_checked(builder, fusion, region, lowering)
                    else:
                        self._lower_unchecked(builder, fusion, region, outputs, lowering)
            except Refusal as refusal:
                # A lowering that is wrong is a fault of its plugin, which the report shows whatever follows.
                inexact_note = inexact_note or refusal.reason * isinstance(refusal, _InexactLowering)
                is_less_specific = fusion.note and (not refusal.near or (lowering and lowering.always_refuses))
                fusion.note = inexact_note or (fusion.note if is_less_specific else refusal.reason)
                fusion.unverified = ""
            else:
                fusion.became, fusion.note = self._target.name, inexact_note
                fusion.lowering = name
                fusion.alternatives = [
                    key for key, other in candidates[index + 1 :] if other and not other.always_refuses
                ]
                return True
        return False

    def _lower_checked(self, builder: Builder, fusion: Fusion, region: Region, lowering: Lowering | None) -> None:
        """Replace `region` by what `lowering` emits, or without one by the result's inner nodes."""
        if lowering:
            emitted = builder.run_lowering(lowering, region.inputs, fusion.result.attrs)
        else:
            emitted = self._emit_inner_nodes(builder, fusion, region)
        fusion.unverified = self._verify(builder, fusion, region, emitted, lowering)
        others = builder.declarations.replacements
        replacement.require_acyclic(others)
        ports = [*region.outputs[: len(emitted)], *others]
        replacement.replace_region(builder, region, ports, [*emitted, *others.values()])

    def _lower_unchecked(
        self, builder: Builder, fusion: Fusion, region: Region, outputs: list[Port], lowering: Lowering | None
    ) -> None:
        if not (lowering and lowering.allow_unchecked):
            raise Refusal("it is not numerically verified")
        emitted = builder.run_lowering(lowering, replacement.list_kernel_inputs(fusion, region), fusion.result.attrs)
        self._require_signature(fusion, emitted, outputs, len(outputs))
        fusion.unverified = f"{fusion.result.op} has no definition"
        replacement.replace_region(builder, region, outputs, emitted)

    def _describe_lowering(self, fusion: Fusion) -> str:
        return f"the lowering of {fusion.result.op} for target {self._target.name!r}"

    def _require_signature(
        self, fusion: Fusion, emitted: Sequence[Port], expected: Sequence[Port], min_count: int
    ) -> None:
        subject = self._describe_lowering(fusion)
        is_complete = min_count <= len(emitted) <= len(expected)
        require(is_complete, f"{subject} returned {len(emitted)} outputs, expected {len(expected)}")
        for port, original in zip(emitted, expected, strict=False):
            is_same_dtype = port.dtype == original.dtype or not (port.dtype and original.dtype)
            is_inferred = port.node.semantics and port.node.semantics.op.shape
            require(is_same_dtype or not is_inferred, f"{subject} returned {port.dtype}, expected {original.dtype}")

    def _verify(
        self, builder: Builder, fusion: Fusion, region: Region, outputs: Sequence[Port], lowering: Lowering | None
    ) -> str:
        """Refuse if the emitted nodes differ from the fused type. Returns why they could not be compared, if so."""
        op, attrs = fusion.definition, fusion.result.attrs
        assert op
        self._require_signature(fusion, outputs, region.outputs, op.min_outputs or len(region.outputs))
        inputs: Sequence[Port | None] = region.inputs
        if lowering and op.shrink:
            scratch = self._create_builder(Graph(builder.graph.dialect))
            # A lowering that does not take small tensors is verified at full size.
            with suppress(Refusal, PluginError), scratch.attempt(builder.site):
                small_inputs, small_attrs = op.shrink(inputs, attrs, partial(_create_test_input, builder, scratch))
                outputs = scratch.run_lowering(lowering, small_inputs, small_attrs)
                builder, inputs, attrs = scratch, small_inputs, small_attrs
        emitted = find_emitted_region({*builder.created, *builder.reused}, inputs, outputs, builder.declarations)
        constrained = tuple(port in builder.constraints for port in emitted.inputs)
        if (key := (compute_structure_key(emitted), op, repr(attrs), constrained)) not in self._verdicts:
            try:
                self._verdicts[key] = self._compare(builder, emitted, inputs, op, attrs)
            except Refusal as refusal:
                self._verdicts[key] = _InexactLowering(
                    f"{self._describe_lowering(fusion)} is not exact: {refusal.reason}"
                )
        if isinstance(verdict := self._verdicts[key], Refusal):
            raise verdict.with_traceback(None)
        return verdict

    def _compare(
        self, builder: Builder, emitted: Region, inputs: Sequence[Port | None], op: Op, attrs: Attributes
    ) -> str:
        families = self._families.setdefault(op, VerifiedFamilies(op))
        has_same_inputs = emitted.inputs == list(inputs) and not builder.declarations.replacements
        if has_same_inputs and families.accepts(emitted, attrs):
            return ""
        reason = verify_lowering(emitted, inputs, op, attrs, builder.constraints, builder.declarations)
        if has_same_inputs and not reason:
            families.add(emitted, attrs)
        return reason

    def _emit_inner_nodes(self, builder: Builder, fusion: Fusion, region: Region) -> list[Port]:
        def emit(node: InnerNode, inputs: list[Port | None]) -> Sequence[Port]:
            if node.op == "constant":
                return [builder.constant(node.attrs["value"], node.attrs.get("dtype"))]
            try:
                if node.op in self._lowerings:
                    return builder.lower(node.op, *inputs, **node.attrs)
                return builder.neutral(node.op, *inputs, **node.attrs)
            except Refusal:
                if self._target.fallback != "custom":
                    raise
            custom = builder.emit_custom_op(node, inputs, len(node.outputs))
            if definition := fusion.inner_definitions.get(node.op):
                builder.attach_definition(custom, definition, inputs, node.attrs)
            return custom.outputs

        return ReplacementGraph(fusion.result.inner_nodes, region).run(region.inputs, emit)


def _count_original_nodes(fusion: Fusion) -> int:
    return len(fusion.region.members) + sum(_count_original_nodes(child) - 1 for child in fusion.children)


def _create_test_input(builder: Builder, scratch: Builder, template: Port, shape: Shape | None) -> Port:
    info = template.facts
    # Quantized weights are bytes.
    if shape is not None and info.dtype in (*MANTISSA_BITS, "uint8") and builder.is_foldable(template):
        sizes = tuple(size for size in shape if isinstance(size, int))
        values = generate_random_values(sizes, len(scratch.created))
        return scratch.constant(values * 1e6 % 256 if info.dtype == "uint8" else values, info.dtype)
    return scratch.graph.add_input("input", TensorInfo.intern(info.dtype, shape, weight=info.weight))


def index_lowerings(target: Target, lowerings: Iterable[Lowering]) -> Mapping[str, list[Lowering]]:
    """Return the lowerings of each fused type, those of the nearest target first."""
    priorities = {name: index for index, name in enumerate((target.name, *target.inherits))}
    index: dict[str, list[Lowering]] = {}
    for each in sorted((each for each in lowerings if each.target in priorities), key=lambda x: priorities[x.target]):
        index.setdefault(each.op, []).append(each)
    return index
