"""Finding the boundary of an expert block from its router's selection, by dataflow alone."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from scopefuse import (
    Dim,
    Node,
    OpCategory,
    Port,
    Refusal,
    Region,
    breadth_first,
    find_ancestors,
    find_value_consumers,
    is_data_movement,
    is_no_op,
    is_shape_reader,
    require,
    resolve_dim,
    trace_consumers,
)
from scopefuse_blocks.experts.definition import Dispatch, Routing
from scopefuse_blocks.experts.linears import Linear, group_by_role, is_contraction, match_linear
from scopefuse_blocks.experts.routing import (
    count_elements,
    describe_indices,
    is_bounded,
    is_float,
    is_selection,
)

_MAX_NODES_PER_EXPERT = 100
_MAX_OUTPUT_CANDIDATES = 24


@dataclass(frozen=True)
class Block:
    """A candidate. `up_groups` has the first contractions of the experts: one list, or those of gate and up."""

    region: Region
    routing: Routing
    up_groups: list[list[Linear]]
    downs: list[Linear]
    dispatch: Dispatch


class BlockSearch:
    """Everything that depends on a selection meets again in the block's output, so that is searched for first."""

    def __init__(self, selection: Node, routing: Routing) -> None:
        self._indices = selection.outputs[-1]
        self._routing = routing
        self._limit = _MAX_NODES_PER_EXPERT * (routing.expert_count + 2)
        self._router = set(find_ancestors(selection.operands, lambda node: not is_contraction(node), depth=24))
        self._routed = {self._indices}
        """The tensors whose values depend on the selection."""

    @property
    def has_router(self) -> bool:
        return any(is_contraction(port.node) for port in self._router)

    def list_outputs(self) -> Iterator[Port]:
        """Yield the tensors through which all paths from the selection pass, up to the next selection."""
        pending: list[tuple[float, str, Node]] = []
        unvisited_consumers: dict[Port, set[Node]] = {}
        ports, candidate_count = [self._indices], 0
        for _ in range(self._limit):
            for port in ports:
                if consumers := {node for node in find_value_consumers(port) if node.outputs}:
                    unvisited_consumers[port] = consumers
                for node in consumers:
                    heapq.heappush(pending, (node.topological_index, node.name, node))
            is_dominator = ports and unvisited_consumers.keys() <= {ports[0]}
            if is_dominator and is_float(ports[0]) and self._has_token_rows(ports[0]):
                candidate_count += 1
                yield ports[0]
            while pending and pending[0][-1].output in self._routed:
                heapq.heappop(pending)
            if not pending or is_selection(node := heapq.heappop(pending)[-1]):
                return
            if candidate_count > _MAX_OUTPUT_CANDIDATES:
                return
            for port in filter(None, node.inputs):
                if port in unvisited_consumers:
                    unvisited_consumers[port].discard(node)
                    if not unvisited_consumers[port]:
                        del unvisited_consumers[port]
            self._routed.update(ports := node.outputs)

    def find_block(self, output: Port) -> Block:
        """Return the block that ends in `output`, or in a reshape of it."""
        if not (downs := self._find_linears([output])):
            raise Refusal("no weights lie between the selection and this tensor", at=output.node, near=False)
        ups = self._find_linears(linear.x for linear in downs)
        if not ups or any(linear.node is other.node for linear in ups[:1] for other in downs):
            raise Refusal("the selection does not mix two-layer experts", at=downs[0].node, near=False)
        x, output, x_path = self._find_input(ups, output)
        require(x.dtype == output.dtype, f"the experts take {x.dtype} and return {output.dtype}", at=output.node)
        linears = [*ups, *downs]
        weights = list(dict.fromkeys(port for linear in linears for port in (*linear.matrices, *linear.biases)))
        indices, scores, routing = self._find_routing(output, {x, *weights}, linears, set(x_path))
        inputs = [x, indices, scores, *weights]
        members = _enclose(inputs, output, [node for linear in linears for node in linear.weight_nodes], x_path)
        if any(port in self._routed and port is not ups[0].x for port in ups[0].node.operands[:2]):
            dispatch: Dispatch = "gathered"
        elif any(is_data_movement(port.node) and _has_routed_index(port.node, self._routed) for port in x_path):
            dispatch = "sparse"
        else:
            dispatch = "dense"
        return Block(Region(members, inputs, [output]), routing, group_by_role(ups), downs, dispatch)

    def _has_token_rows(self, port: Port) -> bool:
        if not port.facts.shape:
            return False
        row_size = resolve_dim(port.shape[-1])
        return count_elements(port) * self._routing.k == resolve_dim(count_elements(self._indices) * row_size)

    def _find_linears(self, starts: Iterable[Port]) -> list[Linear]:
        """Return the nearest contractions with weights behind `starts`, other than the router's."""
        linears: list[Linear] = []

        def get_operands(port: Port) -> list[Port]:
            if is_contraction(port.node) and (linear := match_linear(port.node)):
                linears.append(linear)
                return []
            return port.node.operands

        def is_activation(port: Port) -> bool:
            return is_float(port) and port not in self._router and not port.facts.known

        breadth_first(starts, get_operands, enter=is_activation, limit=self._limit)
        return sorted(linears, key=lambda linear: linear.node.topological_index)

    def _find_input(self, ups: Sequence[Linear], output: Port) -> tuple[Port, Port, list[Port]]:
        """Return an input of all experts and an output of one shape, and the tensors from that input to the experts."""
        width = output.shape[-1]
        paths = []
        for linear in ups:
            paths.append(path := [linear.x])
            while is_data_movement(node := path[-1].node) or node.op in ("cast", "mul"):
                carriers = [port for port in node.operands if is_float(port) and width in (port.facts.shape or ())]
                if node.op == "mul" and (path[-1] not in self._routed or not carriers):
                    break
                path.append(carriers[0] if carriers else node.operands[0])
        common = set(paths[0]).intersection(*paths[1:]) - self._routed
        for end in trace_consumers(output, lambda node: node.kind is OpCategory.RESHAPE or is_no_op(node)):
            for x in (port for port in paths[0] if port in common and port.facts.shape and end.facts.shape):
                if list(map(resolve_dim, x.shape)) == list(map(resolve_dim, end.shape)) and x.shape[-1] == width:
                    return x, end, [port for path in paths for port in path[: path.index(x)]]
        raise Refusal(f"the experts have no common input with the shape of {output}", at=ups[0].node)

    def _find_routing(
        self, output: Port, known: set[Port], linears: Sequence[Linear], x_path: set[Port]
    ) -> tuple[Port, Port, Routing]:
        """Expand backward from `output`, latest first, until one tensor of scores and one of indices are left."""
        contractions = {linear.node for linear in linears}
        computed = breadth_first(
            [node.output for node in contractions],
            lambda port: [result for node in find_value_consumers(port) for result in node.outputs],
            enter=lambda port: port.node.topological_index <= output.node.topological_index,
        )
        frontier: list[tuple[bool, float, int, Port]] = []
        selections: dict[Port, Routing] = {}
        visited, serials, ports = set(known), count(), [output]
        for _ in range(self._limit):
            for port in ports:
                if port not in visited and not port.facts.known and not port.facts.weight:
                    visited.add(port)
                    if routing := describe_indices(port):
                        selections[port] = routing
                    else:
                        is_router = port not in self._routed and port not in computed and port not in x_path
                        heapq.heappush(frontier, (is_router, -port.node.topological_index, next(serials), port))
            require(frontier, "no scores of the router weight the experts", at=output.node)
            port, is_last = heapq.heappop(frontier)[-1], not frontier
            if is_last and len(selections) == 1 and is_float(port) and port not in computed:
                ((indices, routing),) = selections.items()
                for width in (routing.k, routing.expert_count):
                    if self._is_score_tensor(port, indices, routing, width):
                        routing = replace(routing, has_all_scores=width != routing.k, is_bounded=is_bounded(port))
                        return indices, port, routing
            if not port.node.operands or (is_contraction(port.node) and port in self._router):
                port = next((entry[-1] for entry in frontier if entry[-1] not in self._router), port)
                raise Refusal(f"the result depends on {port} beside the input, indices and scores", at=port.node)
            ports = [] if is_shape_reader(port.node) else list(filter(None, port.node.inputs))
        raise Refusal(f"the block has more than {self._limit} nodes", at=output.node)

    def _is_score_tensor(self, port: Port, indices: Port, routing: Routing, width: int) -> bool:
        if port.facts.shape is None or count_elements(port) * routing.k != count_elements(indices) * width:
            return False
        # Scores that are already scattered say nothing about which of them the indices select.
        is_scattered = width != routing.k and port in self._routed
        return not is_scattered and (width == 1 or port.shape[-1] == width)


def _has_routed_index(node: Node, routed: Collection[Port]) -> bool:
    return any(port in routed and not is_float(port) for port in filter(None, node.inputs))


def _enclose(inputs: Sequence[Port], output: Port, weight_nodes: Sequence[Node], x_path: Sequence[Port]) -> set[Node]:
    """Return the nodes that compute `output` from `inputs`, from constants and from the dimensions of `inputs`."""
    sources = set(inputs)
    symbols = {symbol for port in inputs[:3] for symbol in _list_symbols(map(resolve_dim, port.shape))}

    def is_computed(port: Port) -> bool:
        info = port.facts
        if port in sources or port.node.is_constant:
            return False
        values = () if info.value is None else info.value.ravel().tolist()
        sizes = [resolve_dim(size) for size in (*values, *(info.shape or ())) if isinstance(size, Dim)]
        return not (info.known and symbols.issuperset(_list_symbols(sizes)))

    def get_inputs(port: Port) -> list[Port]:
        node = port.node
        require(node.inputs or not node.semantics, f"the result also depends on {port}", at=node)
        require(node.semantics and node.pure, f"{node.type} has no reference implementation", at=node)
        return list(filter(None, node.inputs))

    members = {*weight_nodes, *(port.node for port in breadth_first([output], get_inputs, enter=is_computed))}
    # A size that is read from an inner tensor would keep its producers alive, unless they are cheap views of x.
    views = {port.node for port in x_path if port.facts.shape and count_elements(port) == count_elements(inputs[0])}
    floor = min(node.topological_index for node in members.difference(weight_nodes))
    ancestors = breadth_first(
        members,
        lambda node: [port.node for port in node.inputs if port and port not in sources],
        enter=lambda node: node in members or (node.pure and node.topological_index > floor),
    )
    for node in sorted(ancestors, key=lambda node: node.topological_index):
        if any(port and port.node in members and port.node not in views for port in node.inputs):
            members.add(node)
    return members


def _list_symbols(sizes: Iterable[object]) -> list[object]:
    return [symbol for size in sizes if isinstance(size, Dim) for symbol in size.symbols]
