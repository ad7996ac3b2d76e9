"""For plugins: one view of every loop representation.

for anchor in graph.find(*LOOP_ANCHORS):
    with graph.attempt(anchor):
        loop = Loop(anchor)
"""

from scopefuse.graph.loop_parts import Scan, Stack, Variable, origin, size_in
from scopefuse.graph.loops import LOOP_ANCHORS, Loop

__all__ = ["LOOP_ANCHORS", "Loop", "Scan", "Stack", "Variable", "origin", "size_in"]
