"""Large weights stay on disk while TensorFlow and tf2onnx work on the graph around them."""

import math
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from scopefuse.formats import tensors
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.wire import ByteRange, ByteSource, LazyTensorStore
from scopefuse.graph.tensor_info import MANTISSA_BITS

# tf2onnx needs the values of sizes, paddings and coefficients. None of those is this many bytes of floats.
WITHHELD_BYTES = 1 << 17


class Weight(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    content: ByteRange


class WeightSpillFile(ByteSource):
    """A nameless temporary file, for the weights that no file of the model holds as they are."""

    def __init__(self) -> None:
        super().__init__(b"")
        self.path, self._file = Path(tempfile.gettempdir()), tempfile.TemporaryFile()  # noqa: SIM115

    def _open(self, path: Path) -> BinaryIO:
        assert self._file
        return self._file

    def add(self, content: bytes) -> ByteRange:
        assert self._file
        self._file.seek(self.size)
        self._file.write(content)
        self.size += len(content)
        return ByteRange(self, self.size - len(content), len(content))


def externalize_weights(graph_def: Any, payloads: LazyTensorStore) -> dict[str, Weight]:
    """Turn the large constants into placeholders, and return them by tensor name."""
    weights = {}
    for node in graph_def.node:
        # A constant with a control input may lie in a loop frame or a branch, where no placeholder can.
        if node.op == "Const" and not node.input and (weight := _on_disk(node.attr["value"].tensor, payloads)):
            weights[f"{node.name}:0"] = weight
            make_placeholder(node, weight.dtype, weight.shape)
    return weights


def make_placeholder(node: Any, dtype: str, shape: Any) -> Any:
    node.op = "Placeholder"
    node.ClearField("input")
    node.ClearField("attr")
    node.attr["dtype"].type = protos.DTYPE_CODES[dtype]
    protos.write_shape(node.attr["shape"].shape, shape)
    return node


def _on_disk(tensor: Any, payloads: LazyTensorStore) -> Weight | None:
    dtype, shape = protos.DTYPES.get(tensor.dtype, ""), tuple(dim.size for dim in tensor.tensor_shape.dim)
    if dtype not in MANTISSA_BITS or (size := math.prod(shape) * tensors.item_size(dtype)) < WITHHELD_BYTES:
        return None
    match payloads.restore(tensor.tensor_content):
        case [ByteRange() as content] if len(content) == size:
            return Weight(dtype, shape, content)
    return None
