"""Limits far above any real model, which bound the time and memory that a malformed file can cost."""

from scopefuse.errors import ModelError

# A file that exceeds one of these is rejected.
MAX_NODES = 1_000_000
MAX_OUTPUTS = 1 << 16
"""The number of outputs of one node."""
MAX_TENSORS = 2 * MAX_NODES
MAX_GRAPH_ENTRIES = 4 * MAX_NODES
"""Nodes, weights and declarations of one graph, which can be counted before it is parsed."""
MAX_SCOPE_DEPTH = 256
MAX_MESSAGE_DEPTH = 100
"""Protobuf's own limit. An ONNX body takes three levels."""
MAX_MESSAGE_BYTES = 2**31 - 1
"""Protobuf's own limit."""
MAX_RULE_FILE_BYTES = 16 << 20

# A shape or value that exceeds one of these is treated as unknown, and regions that need it are not fused.
MAX_RANK = 32
MAX_SIZE = 2**63 - 1
MAX_DIM_TERMS = 64
MAX_DIM_DEGREE = 16
MAX_EXPANDED_ELEMENTS = 1 << 24
"""The element count of a constant that the file stores as fewer values."""
MAX_CONTRACTION_STEPS = 1 << 28
MAX_WINDOW_TAPS = 1 << 14
"""Elements of a convolution's or a pooling's window."""


def check_limit(count: int, limit: int, noun: str) -> None:
    """Raise ModelError if `count` exceeds `limit`. `noun` names what is counted."""
    if count > limit:
        raise ModelError(f"the model has more than {limit:,} {noun}, which is the limit")


class NodeLimitCounter:
    """Counts nodes and tensors while a model is read, and raises ModelError as soon as a limit is exceeded."""

    def __init__(self) -> None:
        self._node_count = self._tensor_count = 0

    def count(self, name: str, op: str, output_count: int) -> None:
        self._node_count += 1
        self._tensor_count += output_count
        if self._node_count > MAX_NODES or self._tensor_count > MAX_TENSORS or len(name) > MAX_SCOPE_DEPTH:
            check_limit(self._node_count, MAX_NODES, "nodes")
            check_limit(name.count("/"), MAX_SCOPE_DEPTH, "scopes around a node")
            self.count_tensors(0)
        # The parenthesis is reserved for virtual nodes (inputs and initializers).
        if op[:1] == "(":
            raise ModelError(f"{op!r} is not the name of an op")

    def count_tensors(self, tensor_count: int) -> None:
        self._tensor_count += tensor_count
        check_limit(self._tensor_count, MAX_TENSORS, "tensors")
