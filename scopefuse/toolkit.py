"""Traversal, slicing, copying and editing of graphs in any format."""

from typing import TYPE_CHECKING

from scopefuse.graph.lifting import Lifted
from scopefuse.graph.subgraphs import SubGraph, inverted_sub_graph_between, sub_graph_between
from scopefuse.graph.traversal import (
    Step,
    breadth_first,
    consumers,
    data_consumers,
    data_producers,
    depth_first,
    is_connected,
    nearest_producers,
    neighbourhood,
    nodes_matching,
    path_to,
    producers,
    roots,
)

if TYPE_CHECKING:
    from scopefuse.editing.editor import Editor

__all__ = [
    "Editor",
    "Lifted",
    "Step",
    "SubGraph",
    "breadth_first",
    "consumers",
    "data_consumers",
    "data_producers",
    "depth_first",
    "inverted_sub_graph_between",
    "is_connected",
    "nearest_producers",
    "neighbourhood",
    "nodes_matching",
    "path_to",
    "producers",
    "roots",
    "sub_graph_between",
]


def __getattr__(name: str) -> type[Editor]:
    """Import the editor lazily: plugins import this module only for its traversals."""
    if name != "Editor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from scopefuse.editing.editor import Editor

    return Editor
