"""Comparison of tensor information up to a renaming of symbols.

Each function of a model has symbols of its own, and a SavedModel stores a layer in many functions.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache

from scopefuse.graph.symbolic_dims import Dim, Size, Symbol, resolve_dim
from scopefuse.graph.tensor_info import Array, TensorInfo


@lru_cache(maxsize=4096)
def canonicalize_tensor_infos(infos: tuple[TensorInfo, ...]) -> Hashable:
    """Return a key that is equal for two sequences if a renaming of symbols maps one to the other."""
    symbol_indices: dict[Symbol, int] = {}

    def canonicalize_dim(size: Hashable) -> Hashable:
        if not isinstance(size, Dim):
            return size
        for symbol in size.symbols:
            symbol_indices.setdefault(symbol, len(symbol_indices))
        return frozenset((tuple(sorted(map(symbol_indices.__getitem__, term))), n) for term, n in size.terms.items())

    def canonicalize_array(array: Array) -> Hashable:
        return tuple(map(canonicalize_dim, array.flat)) if array.dtype == object else array.tobytes()

    def canonicalize_info(info: TensorInfo) -> Hashable:
        contents = [None if array is None else canonicalize_array(array) for array in (info.value, info.fill)]
        return info.dtype, info.weight, info.shape is None, tuple(map(canonicalize_dim, info.shape or ())), *contents

    keys = {info: canonicalize_info(info) for info in dict.fromkeys(infos)}
    own_symbols = dict(symbol_indices)
    relations: list[Hashable] = [(s.name, canonicalize_dim(resolve_dim(Dim({(s,): 1})))) for s in own_symbols]
    broadcasts: dict[Size, list[int]] = defaultdict(list)
    for symbol, index in own_symbols.items():
        for part in symbol.broadcast_of:
            broadcasts[part].append(index)
    # Of a size from elsewhere only its broadcasts matter. A residual stream gains one such size in each layer.
    is_own = {part: symbol_indices.keys() >= set(get_symbol_order(part)) for part in broadcasts}
    relations.append(frozenset((canonicalize_dim(p) if is_own[p] else None, *broadcasts[p]) for p in broadcasts))
    # A frozenset caches its hash, which every cache lookup needs.
    return frozenset([(*map(keys.__getitem__, infos), *relations)])


def get_symbol_order(size: int | Dim) -> list[Symbol]:
    """Return a sort key for `size` that is the same on every run."""
    return size.symbols if isinstance(size, Dim) else []
