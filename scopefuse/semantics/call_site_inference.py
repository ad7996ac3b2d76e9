"""What a function may assume about its arguments when it has several callers, and what each call returns."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from scopefuse.graph.fingerprint import get_symbol_order
from scopefuse.graph.symbolic_dims import Dim, Size, Symbol, broadcast_size, resolve_dim
from scopefuse.graph.tensor_info import INTEGERS, TensorInfo


class ArgumentJoin:
    """Information that is valid for every caller so far. Dimensions in which callers differ are local symbols."""

    def __init__(self, facts: Sequence[TensorInfo], *, declared: bool = False) -> None:
        self.facts = list(facts)
        self._local_dims: set[Size] = {size for info in facts for size in _list_dims(info)} if declared else set()

    def admit(self, arguments: Sequence[TensorInfo]) -> bool:
        """Widen the information until it covers `arguments` too. Returns whether it changed."""
        if self._bind_dims(arguments) is not None:
            return False
        symbols: dict[tuple[Size, Size], Dim] = {}

        def join_sizes(joined: Size, argument: Size) -> Size:
            if joined == argument and joined not in self._local_dims:
                return joined
            return symbols.setdefault((joined, argument), Dim.fresh())

        for index, (joined, argument) in enumerate(zip(self.facts, arguments, strict=True)):
            shape = (
                tuple(map(join_sizes, joined.shape or (), argument.shape or (), strict=False))
                if _have_same_rank(joined, argument)
                else None
            )
            value, fill = (joined.value, joined.fill) if _have_same_contents(joined, argument) else (None, None)
            dtype = joined.dtype if joined.dtype == argument.dtype else None
            self.facts[index] = TensorInfo.intern(dtype, shape, value, fill, joined.weight and argument.weight)
        self._local_dims = set(symbols.values())
        return True

    def translate_results(self, arguments: Sequence[TensorInfo], results: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Return the results in one caller's dimensions. Those that arise in the function are new for each call."""
        sizes = {symbol: _as_dim(symbol) for info in self.facts for size in _list_dims(info) for symbol in size.symbols}
        sizes |= {
            dim.symbols[0]: size for dim, size in (self._bind_dims(arguments) or {}).items() if isinstance(dim, Dim)
        }

        def translate_size(size: Size) -> Size:
            return size.substitute(translate_symbol) if isinstance(size, Dim) else size

        def translate_symbol(symbol: Symbol) -> Size:
            if symbol not in sizes:
                new = Dim.fresh(symbol.name, symbol.role)
                sizes[symbol] = new
                try:
                    if symbol.broadcast_of:
                        sizes[symbol] = reduce(
                            broadcast_size, sorted(map(translate_size, symbol.broadcast_of), key=get_symbol_order)
                        )
                    elif symbol.expected is not None:
                        new.symbols[0].expected = translate_size(resolve_dim(_as_dim(symbol)))
                except ValueError:
                    pass  # This call would fail.
            return sizes[symbol]

        def translate_info(facts: TensorInfo) -> TensorInfo:
            value = facts.value
            if value is not None and value.dtype == object:
                value = np.array([translate_size(item) for item in value.flat], object).reshape(value.shape)
                if facts.dtype in INTEGERS and all(isinstance(item, int) for item in value.flat):
                    value = value.astype(facts.dtype)
            shape = facts.shape and tuple(map(translate_size, facts.shape))
            return TensorInfo.intern(facts.dtype, shape, value, facts.fill, facts.weight)

        return [translate_info(facts) for facts in results]

    def _bind_dims(self, arguments: Sequence[TensorInfo]) -> dict[Size, Size] | None:
        """Return the value of each local symbol, or None if the information does not cover these arguments."""
        binding: dict[Size, Size] = {}
        for joined, argument in zip(self.facts, arguments, strict=True):
            if joined.dtype not in (None, argument.dtype) or joined.weight > argument.weight:
                return None
            if (joined.value is not None or joined.fill is not None) and not _have_same_contents(joined, argument):
                return None
            if joined.shape is not None and not _have_same_rank(joined, argument):
                return None
            for size, argument_size in zip(joined.shape or (), argument.shape or (), strict=False):
                if (binding.setdefault(size, argument_size) if size in self._local_dims else size) != argument_size:
                    return None
        return binding


def _as_dim(symbol: Symbol) -> Size:
    return Dim({(symbol,): 1})


def _list_dims(facts: TensorInfo) -> Iterator[Dim]:
    values = facts.value.flat if facts.value is not None and facts.value.dtype == object else ()
    return (size for size in (*(facts.shape or ()), *values) if isinstance(size, Dim))


def _have_same_rank(a: TensorInfo, b: TensorInfo) -> bool:
    return a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape)


def _have_same_contents(a: TensorInfo, b: TensorInfo) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.value is not None and b.value is not None and object in (a.value.dtype, b.value.dtype):
        return list(a.value.flat) == list(b.value.flat)
    pairs = ((a.value, b.value), (a.fill, b.fill))
    return all(x is y if x is None or y is None else x.tobytes() == y.tobytes() for x, y in pairs)
