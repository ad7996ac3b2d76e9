"""Resolving the weights of a cell, and comparing them across steps."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from scopefuse import Array, Interpreter, Port, Refusal, Region, compute_value_key, require
from scopefuse.loops import Loop
from scopefuse_rnn.column_slices import MAX_ELEMENTS, Mismatch, create_index_tensor, is_static_rearrangement
from scopefuse_rnn.description import Block, Values, Weight


def resolve_loop_weight(loop: Loop, block: Block) -> Weight:
    """Return `block` in terms of a loop input, through the slices and transposes in the loop's body."""
    moves, port = [], block.input
    while not (outside := loop.outside(port)) and not port.node.is_constant:
        node = port.node
        is_copy = node.op in ("identity", "read_variable") or (node.op == "cast" and port.dtype == block.input.dtype)
        require(
            is_copy or is_static_rearrangement(node), f"the weight {block.input} is computed inside the loop", at=node
        )
        moves += [] if is_copy else [port]
        port = node.operands[0]
    if moves:
        block = _trace_block(moves[::-1], block)
    if outside:
        return replace(block, input=outside)
    return Values.from_array(block.cut(read_constant(port)))


def _trace_block(moves: list[Port], block: Block) -> Block:
    """Return the block of the first operand of `moves` that they turn into `block`."""
    shape = moves[0].node.operands[0].shape
    refusal = Refusal(f"the weight {block.input} is not a contiguous block of a tensor", at=block.input.node)
    if not all(isinstance(size, int) for size in shape):
        raise refusal
    try:
        moved = indices = create_index_tensor(shape)
        for port in moves:
            (moved,) = Interpreter(Region([port.node], port.node.operands, [port])).run([moved])
    except Mismatch, Refusal:
        raise refusal from None
    expected = block.cut(moved)
    first, last = np.array(np.unravel_index([expected.flat[0], expected.flat[-1]], indices.shape)).T
    if (first <= last).all() and np.prod(last + 1 - first) == expected.size:
        for transposed in (False, True):
            box = Block(block.input, tuple(first.tolist()), tuple((last + 1).tolist()), block.shape, transposed)
            if np.array_equal(box.cut(indices), expected):
                return box
    raise refusal


def fingerprint_weight(block: Block) -> Hashable:
    """Return a key that is equal for weights that unrolled steps each slice from the same tensor."""
    return compute_value_key(block.input), block.start, block.stop, block.transposed


def read_constant(constant: Port) -> Array:
    array = constant.node.graph.dialect.array(constant.node)
    require(array.size <= MAX_ELEMENTS, f"{constant} is too large to rearrange")
    return array
