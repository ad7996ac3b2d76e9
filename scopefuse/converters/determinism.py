"""tf2onnx iterates over sets of nodes and names tensors by address, so unpatched its output differs between runs."""

from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet

# tf2onnx keeps these numbers in one table with input indices.
_FIRST_ID = 1 << 20


class SortedSet(set[object]):
    """Replaces `set` in tf2onnx's modules."""

    def __iter__(self) -> Iterator[object]:
        return iter(sorted(super().__iter__(), key=_get_name))

    def pop(self) -> object:
        self.remove(first := min(super().__iter__(), key=_get_name))
        return first

    def __sub__(self, other: AbstractSet[object]) -> SortedSet:
        return SortedSet(super().__sub__(other))

    def __or__(self, other: AbstractSet[object]) -> SortedSet:
        return SortedSet(super().__or__(other))

    def union(self, *others: Iterable[object]) -> SortedSet:
        return SortedSet(super().union(*others))

    def __and__(self, other: AbstractSet[object]) -> SortedSet:
        return SortedSet(super().__and__(other))


def create_id_function() -> Callable[[object], int]:
    """Return a deterministic replacement for `id`, from which tf2onnx derives names."""
    ids: dict[int, tuple[int, object]] = {}
    return lambda item: ids.setdefault(id(item), (_FIRST_ID + len(ids), item))[0]


def _get_name(item: object) -> str:
    return str(getattr(item, "name", item))
