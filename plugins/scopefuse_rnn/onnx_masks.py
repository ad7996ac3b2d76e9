"""Masks for kernels that take only lengths: compact the valid steps, run the kernel, and scatter its results."""

from functools import cached_property

from scopefuse import OnnxBuilder, Port
from scopefuse_rnn.description import Direction, Steps


def make_time_major(b: OnnxBuilder, steps: Steps) -> Port:
    if steps.time_axis is not None:
        return b.transpose(steps.inputs[0], [1, 0, 2]) if steps.time_axis else steps.inputs[0]
    rows = [b.unsqueeze(port, [0]) for port in steps.inputs]
    return b.op("Concat", *rows, axis=0) if rows[1:] else rows[0]


class MaskLowering:
    """Which steps of a time-major `x` are valid in a direction that has a mask or lengths."""

    def __init__(self, builder: OnnxBuilder, x: Port, direction: Direction) -> None:
        self._b = builder
        self._x = x
        self._direction = direction

    def _emit_size(self, axis: int) -> Port:
        return self._b.sizes([self._b.size(self._x, axis)])

    def _emit_indices(self, axis: int) -> Port:
        return self._b.op("Range", 0, self._b.squeeze(self._emit_size(axis), [0]), 1)

    @cached_property
    def _flags(self) -> Port:
        """1 for each valid step, as [time, batch]."""
        b, mask = self._b, self._direction.mask
        if mask is None:
            valid = b.op("Less", b.unsqueeze(self._emit_indices(0), [1]), self._counts, since=9)
            return b.cast(valid, "int64")
        flags = b.cast(b.reshape(mask.inputs[0] if mask.time_axis else make_time_major(b, mask), [0, 0]), "int64")
        flags, steps = b.transpose(flags, [1, 0]) if mask.time_axis else flags, self._emit_size(0)
        if flags.facts.shape and self._x.facts.shape and flags.shape == self._x.shape[:2]:
            return flags
        # The loop reads as many rows as x has, from the end that it starts at, and broadcasts them over the batch.
        flags = b.slice(flags, 0, b.op("Neg", steps)) if self._direction.reverse else b.slice(flags, 0, 0, steps)
        return b.expand(flags, [1, self._emit_size(1)])

    @cached_property
    def _counts(self) -> Port:
        b, lengths = self._b, self._direction.lengths
        if lengths is None:
            return b.reduce("ReduceSum", self._flags, [0], keepdims=False)
        counts = b.expand(b.cast(b.reshape(lengths, [-1]), "int64"), [self._emit_size(1)])
        # Min and Max take integers only from opset 12.
        counts = b.op("Where", b.op("Less", counts, self._emit_size(0), since=9), counts, self._emit_size(0))
        return b.op("Where", b.op("Less", counts, 0, since=9), 0, counts)

    @property
    def lengths(self) -> Port:
        return self._b.cast(self._counts, "int32")

    @property
    def has_valid_step(self) -> Port:
        return self._b.op("Greater", self._counts, 0)

    def compact_steps(self, width: int) -> Port:
        """Return x with each sample's valid steps first. TopK keeps equal flags in their order."""
        if self._direction.mask is None:
            return self._x
        order = self._b.node("TopK", self._flags, self._emit_size(0), axis=0, outputs=2, since=11).outputs[1]
        return self._gather_rows(self._x, order, width)

    def scatter_steps(self, y: Port, width: int, *, reverse: bool, repeats_previous: bool, fill: Port) -> Port:
        """Return a kernel's results at their original steps. Invalid steps get the previous result or `fill`."""
        b = self._b
        if self._direction.mask is None and not repeats_previous:
            return y
        valid_count = b.op("CumSum", self._flags, 0)
        source = b.op("Sub", valid_count, self._flags if reverse else 1)
        if not repeats_previous:
            exists = b.cast(self._flags, "bool")
        else:
            exists = b.op("Less", source, self._counts) if reverse else b.op("Greater", valid_count, 0)
        return b.op("Where", b.unsqueeze(exists, [2]), self._gather_rows(y, source, width), fill)

    def _gather_rows(self, sequence: Port, steps: Port, width: int) -> Port:
        """Return, for each [time, batch] position, that sample's row at the index in `steps`."""
        b = self._b
        rows = b.op("Add", b.op("Mul", steps, self._emit_size(1)), self._emit_indices(1))
        return b.op("Gather", b.reshape(sequence, [-1, width]), rows, since=11)
