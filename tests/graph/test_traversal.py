"""The searches, against networkx on random graphs."""

import random

import networkx as nx
import pytest

from scopefuse import Graph, GraphError, Node, toolkit
from scopefuse.graph import traversal
from scopefuse.graph.op_schema import INPUT


def graph_of(edges, *, controls=(), nodes=(), inputs=(), types=None):
    graph = Graph(None)
    for name in dict.fromkeys([*nodes, *(name for edge in (*edges, *controls) for name in edge)]):
        graph.add(Node(name, (types or {}).get(name, "Op"), semantics=INPUT if name in inputs else None))
    for source, reader in edges:
        graph.append_input(graph[reader], graph[source].output)
    for source, reader in controls:
        graph.add_control(graph[source], graph[reader])
    return graph


def names(nodes):
    return [node.name for node in nodes]


@pytest.fixture(params=range(12))
def graph_pair(request):
    """One random graph for each library. Every other one has cycles."""
    peer = nx.relabel_nodes(nx.gnp_random_graph(25, 0.09, seed=request.param, directed=True), str)
    if request.param % 2:
        peer.remove_edges_from([(a, b) for a, b in peer.edges if int(a) > int(b)])
    return graph_of(list(peer.edges), nodes=peer), peer


def test_depth_first_orders_and_back_edges(graph_pair):
    graph, peer = graph_pair
    before, after, back = [], [], []
    returned = toolkit.depth_first(
        graph,
        toolkit.consumers,
        pre_order=before.append,
        post_order=after.append,
        on_back_edge=lambda *edge: back.append(tuple(names(edge))),
    )
    assert names(before) == list(nx.dfs_preorder_nodes(peer))
    assert names(after) == names(returned) == list(nx.dfs_postorder_nodes(peer))
    assert all(nx.has_path(peer, open_node, current) for current, open_node in back)
    assert nx.is_directed_acyclic_graph(nx.restricted_view(peer, [], back))


def test_breadth_first_paths_and_neighbourhoods(graph_pair):
    graph, peer = graph_pair
    for node in graph:
        trail = toolkit.breadth_first([node])
        assert names(trail) == list(nx.bfs_tree(peer, node.name))
        distances = nx.single_source_shortest_path_length(peer, node.name)
        assert {other.name: len(toolkit.path_to(other, trail)) - 1 for other in trail} == distances
        assert set(names(toolkit.depth_first([node], toolkit.producers))) == {node.name, *nx.ancestors(peer, node.name)}
        for step, view in (
            (toolkit.consumers, peer),
            (toolkit.producers, peer.reverse()),
            (None, peer.to_undirected()),
        ):
            assert set(names(toolkit.neighbourhood(node, 2, step))) == set(nx.ego_graph(view, node.name, 2))


def test_connectedness(graph_pair):
    graph, peer = graph_pair
    for size in range(1, 26):
        chosen = random.Random(size).sample(list(peer), size)
        assert toolkit.is_connected(map(graph.__getitem__, chosen)) == nx.is_weakly_connected(peer.subgraph(chosen))
    assert toolkit.is_connected([])


def test_sub_graphs(graph_pair):
    graph, peer = graph_pair
    for start in peer:
        for end in sorted(nx.descendants(peer, start))[:3]:
            flood = nx.DiGraph(
                [(a, b) for a, b in peer.edges if a != end] + [(b, a) for a, b in peer.edges if b != start]
            )
            found = toolkit.sub_graph_between([graph[start]], [graph[end]])
            assert set(names(found.nodes)) == {start, *nx.descendants(flood, start)}
            cut = nx.restricted_view(peer, [], peer.in_edges(start))
            inverted = toolkit.inverted_sub_graph_between([graph[end]], [graph[start]])
            assert set(names(inverted.nodes)) == {end, *nx.ancestors(cut, end)}


def test_enter_hides_a_node_and_advance_only_stops_at_it():
    graph = graph_of(["ab", "bc", "cd"])
    for walk in (toolkit.depth_first, toolkit.breadth_first):
        assert sorted(names(walk([graph["a"]], toolkit.consumers, enter=lambda n: n.name != "c"))) == ["a", "b"]
        assert sorted(names(walk([graph["a"]], toolkit.consumers, advance=lambda n: n.name != "c"))) == ["a", "b", "c"]
        assert not walk([graph["a"]], toolkit.consumers, enter=lambda n: False)


def test_control_edges_count_unless_the_step_leaves_them_out():
    graph = graph_of(["ab"], controls=["bc"])
    assert names(toolkit.breadth_first(toolkit.roots(graph))) == ["a", "b", "c"]
    assert names(toolkit.breadth_first([graph["a"]], toolkit.data_consumers)) == ["a", "b"]
    with pytest.raises(GraphError, match="no path leads from a to c"):
        toolkit.sub_graph_between([graph["a"]], [graph["c"]], control=False)
    found = toolkit.sub_graph_between([graph["a"]], [graph["c"]], control=False, allow_unreachable_ends=True)
    assert names(found.nodes) == ["a", "b"]


def test_nearest_producers_stop_at_the_first_hit():
    graph = graph_of(["ab", "bz", "cd", "dz", "ef", "fz"], types=dict.fromkeys("abcez", "Conv") | {"f": "Shape"})
    assert names(toolkit.nearest_producers(graph["z"], ["Conv"])) == ["b", "c", "e"]
    assert names(toolkit.nearest_producers(graph["z"], ["Conv"], give_up_at=["Shape"])) == ["b", "c"]


def test_names_match_at_their_start():
    graph = graph_of([], nodes=["block/a", "block_1/a", "my/block/a"])
    assert names(toolkit.nodes_matching(graph, "block")) == ["block/a", "block_1/a"]


def test_an_input_in_a_sub_graph_is_shown_with_its_path_unless_an_extra_start_hides_it():
    graph = graph_of(["xa", "ab", "bc", "ys", "sb"], inputs="xy")
    ends = [graph["a"]], [graph["c"]]
    with pytest.raises(GraphError, match="a -> b -> s -> y"):
        toolkit.sub_graph_between(*ends)
    with pytest.raises(GraphError, match="c -> b -> s -> y"):
        toolkit.inverted_sub_graph_between(*ends[::-1])
    for find, arguments in ((toolkit.sub_graph_between, ends), (toolkit.inverted_sub_graph_between, ends[::-1])):
        nodes, extra = find(*arguments, is_extra_start=lambda node: node.name == "s")
        assert (sorted(names(nodes)), names(extra)) == (["a", "b", "c", "s"], ["s"])


def test_a_long_ladder_needs_no_recursion_and_one_step_per_node():
    graph = graph_of([(f"{a}{i}", f"{b}{i + 1}") for i in range(3000) for a in "lr" for b in "lr"])
    for walk in (toolkit.depth_first, toolkit.breadth_first):
        steps = []
        walk([graph["l3000"]], lambda node, steps=steps: steps.append(node) or node.producers)
        assert len(steps) == len(set(steps)) == 6001


@pytest.mark.parametrize("limit", [0, 1, 2, 5, 100])
def test_breadth_first_visits_any_hashable_items_up_to_the_limit(limit):
    tree = nx.balanced_tree(2, 3, create_using=nx.DiGraph)
    trail = traversal.breadth_first([0], tree.successors, limit=limit)
    assert list(trail) == list(nx.bfs_tree(tree, 0))[:limit]
    assert all(traversal.path_to(item, trail) == nx.shortest_path(tree, 0, item) for item in trail)


def test_select_dependents_follows_only_paths_within_the_nodes():
    graph = graph_of([("a", "b"), ("b", "c"), ("c", "d"), ("b", "e"), ("f", "e")])
    graph.sorted()
    nodes = [graph[name] for name in "fedb"]
    assert names(traversal.select_dependents(nodes, {graph["a"].output}, lambda node: node.inputs)) == ["b", "e"]
