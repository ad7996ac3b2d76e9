"""Padding around a recurrent kernel, which must not get an empty tensor, and cropping of its results."""

from collections.abc import Sequence

from scopefuse import OnnxBuilder, Port, broadcast_parts, require

type Extent = int | Port
"""A static size, or a dynamic one as a tensor of one element."""


class KernelPadding:
    """Pads the time and batch axes of a time-major `x` to at least 1. onnxruntime's LSTM and GRU abort otherwise."""

    def __init__(self, builder: OnnxBuilder, x: Port, dtype: str) -> None:
        self._b = builder
        self._dtype = dtype
        self.step_count, self.batch_size = builder.size(x, 0), builder.size(x, 1)
        self.step_padding, self.batch_padding = map(self._count_padding, (self.step_count, self.batch_size))
        # Padding the batch takes a third of the time of one step. An empty graph input may raise an error instead.
        self._rejects_empty_batch = self.step_count in (1, 2) and isinstance(self.batch_size, Port)
        if self._rejects_empty_batch:
            input_sizes = {size for node in builder.graph.inputs for size in node.output.facts.shape or ()}
            is_input_size = broadcast_parts(x.shape[1]) <= input_sizes
            require(is_input_size, "guarded against an empty batch, so few steps are slower than the original nodes")
            self.batch_padding = 0

    def _count_padding(self, size: Extent) -> Extent:
        return 0 if isinstance(size, int) else self._b.cast(self._b.op("Equal", size, 0), "int64")

    def pad_input(self, x: Port) -> Port:
        """Also appends the column of ones that multiplies the biases."""
        if self._rejects_empty_batch:
            x = self._b.reshape(x, [0, 0, -1])  # The -1 has no solution if x is empty.
        return self.pad(x, [self.step_padding, self.batch_padding, 1])

    def pad(self, tensor: Port, widths: Sequence[Extent]) -> Port:
        """Append `widths` elements along each axis: ones to a float tensor, and zeros to the lengths."""
        if not any(widths):
            return tensor
        fill = self._b.constant(1.0, self._dtype) if len(widths) > 1 else None
        return self._b.op("Pad", tensor, self._b.sizes([*[0] * len(widths), *widths]), fill, since=11)

    def crop_sequence(self, sequence: Port, hidden_size: int | None) -> Port:
        """`hidden_size` is None unless the last axis was padded."""
        return self._crop(sequence, [self.step_count if self.step_padding else None, None], hidden_size)

    def crop_state(self, state: Port, hidden_size: int | None) -> Port:
        return self._crop(state, [None], hidden_size)

    def _crop(self, tensor: Port, leading_sizes: Sequence[Extent | None], hidden_size: int | None) -> Port:
        sizes = [*leading_sizes, self.batch_size if self.batch_padding else None, hidden_size]
        if not (ends := {axis: size for axis, size in enumerate(sizes) if size is not None}):
            return tensor
        return self._b.op("Slice", tensor, [0] * len(ends), self._b.sizes(list(ends.values())), list(ends), since=11)
