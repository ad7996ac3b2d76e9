"""Inputs for a comparison: the user's arrays, or random ones followed by edge cases."""

import itertools
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import NamedTuple

import numpy as np

from scopefuse.errors import ScopefuseError
from scopefuse.graph.symbolic_dims import Dim, Size, Symbol, broadcast_parts, resolve_dim
from scopefuse.graph.tensor_info import INTEGERS, MANTISSA_BITS, Array, TensorInfo
from scopefuse.runtime.sessions import Feed

type Shapes = Mapping[str, tuple[int, ...]]
type Sizes = Mapping[Symbol, int]

_MAX_VARIED_ALONE = 4
"""How many inputs, and how many dynamic dimensions, get edge cases of their own. A cache has dozens of equal ones."""


def load_feed(inputs: Feed | str | PathLike[str]) -> Feed:
    if isinstance(inputs, Mapping):
        return {name: np.asarray(array) for name, array in inputs.items()}
    try:
        with np.load(inputs) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ScopefuseError(f"{inputs} is not an .npz file of named arrays: {error}") from error


def check_can_generate(name: str, info: TensorInfo) -> None:
    if info.shape is None or info.dtype not in {*INTEGERS, *MANTISSA_BITS, "bool"} - {"bfloat16"}:
        raise ScopefuseError(f"cannot generate input {name}, which is {info}: give real inputs in an .npz file")


def _overwrite(x: Array, value: float, index: tuple[int | slice, ...]) -> Array:
    """Return a copy with `value` at `index`, which sees `x` as [outer, rows, columns]."""
    copy = x.reshape(-1, *(1, 1, *x.shape)[-2:]).copy()
    copy[index] = value
    return copy.reshape(x.shape)


def _create_padding_mask(x: Array, *, left: bool = False) -> Array:
    """Row i has i + 1 zeros, and at least one 1."""
    length = x.shape[-1] if x.ndim else 1
    rows, columns = np.divmod(np.arange(x.size).reshape(x.shape), length)
    counts = np.minimum(rows + 1, length - 1)
    return np.asarray(columns >= counts if left else columns < length - counts)


class _ValueCase(NamedTuple):
    description: str
    kinds: str
    """The dtype kinds of the inputs that `transform` applies to."""
    transform: Callable[[Array], Array]
    create_mask: Callable[[Array], Array] = np.asarray
    """Replaces every integer and boolean input."""
    varies_alone: bool = True


# The squares of the large floats still fit in float16, and the large integers are affordable as sizes and trip counts.
_VALUE_CASES = (
    _ValueCase("negative values", "f", lambda x: -4 * np.abs(x)),
    _ValueCase("large values", "f", lambda x: 30 * x),
    _ValueCase("an outlier", "f", lambda x: _overwrite(x, 200, (0, 0, 0))),
    _ValueCase("a constant value", "f", lambda x: np.full_like(x, 255)),
    _ValueCase("zero padding", "f", lambda x: _overwrite(x, 0, (slice(None), -1)), _create_padding_mask),
    # An overflow upstream reaches all inputs, such as both the keys and the values of a cache.
    _ValueCase("a row of -inf", "f", lambda x: _overwrite(x, -np.inf, (0, 0)), np.ones_like, varies_alone=False),
    _ValueCase("a NaN", "f", lambda x: _overwrite(x, np.nan, (0, 0, 0)), np.ones_like, varies_alone=False),
    _ValueCase("right padding", "biu", _create_padding_mask),
    _ValueCase("left padding", "biu", partial(_create_padding_mask, left=True)),
    _ValueCase("negative integers", "i", lambda x: np.resize([-7, -1, -11, 5, -2, 0, -4], x.shape)),
    _ValueCase("large integers", "iu", lambda x: np.resize([997, 31, 250, 2, 1000, 64, 129], x.shape)),
)


class FeedGenerator:
    """Random floats are normal. Random integers and booleans are 0 or 1, valid as token ids and as masks."""

    def __init__(self, inputs: Mapping[str, TensorInfo], tensors: Collection[TensorInfo]) -> None:
        """`tensors` are those of the whole model, which show the dimensions that are broadcast against others."""
        for name, info in inputs.items():
            check_can_generate(name, info)
        parts = (broadcast_parts(size) for info in tensors for size in info.shape or ())
        self._broadcast_dims = {dim for dims in parts if len(dims) > 1 for dim in dims}
        self._dtypes = {name: info.dtype for name, info in inputs.items()}
        self._shapes = {name: info.shape or () for name, info in inputs.items()}

    def enumerate_sizes(self) -> Iterator[Sizes]:
        """Yield sizes to try in turn: a model may need them equal, one the sum of two, or all large enough."""
        shapes = [[resolve_dim(size) for size in shape] for shape in self._shapes.values()]
        batch = {symbol: 3 for shape in shapes for size in shape[:1] for symbol in _list_symbols(size)}
        symbols = dict.fromkeys(symbol for shape in shapes for size in shape for symbol in _list_symbols(size))
        others = [symbol for symbol in symbols if symbol not in batch]
        yield batch | dict(zip(others, itertools.count(5, 2)))
        yield from (batch | {symbol: 8 if symbol is total else 4 for symbol in others} for total in others)
        yield from (batch | dict.fromkeys(others, size) for size in (8, 64, 224, 1024) if others)

    def generate_feed(self, sizes: Sizes) -> Feed:
        return self._generate_arrays(self._substitute(sizes))

    def generate_edge_cases(self, sizes: Sizes) -> Iterator[tuple[str, Feed]]:
        """Yield descriptions and feeds, which vary the feed for `sizes`. The model may reject some."""
        feed = self.generate_feed(sizes)
        for description, kinds, transform, create_mask, varies_alone in _VALUE_CASES:
            masks = {name: create_mask(x) for name, x in feed.items() if x.dtype.kind != "f" and x.size}
            names = [name for name, array in feed.items() if array.dtype.kind in kinds and array.size]
            groups = [tuple(names), *zip(names[: _MAX_VARIED_ALONE * varies_alone])] if names else []
            for group in dict.fromkeys(groups):
                varied = {**feed, **masks, **{name: transform(feed[name]) for name in group}}
                yield f"{description} in {_join_names(group)}", {n: np.asarray(varied[n], feed[n].dtype) for n in feed}
        visited = [self._substitute(sizes)]
        for shapes in self._enumerate_edge_shapes(sizes):
            if shapes not in visited:
                visited.append(shapes)
                changes = [f"{name}{list(shape)}" for name, shape in shapes.items() if shape != visited[0][name]]
                yield f"the shapes {_join_names(changes)}", self._generate_arrays(shapes)

    def _enumerate_edge_shapes(self, sizes: Sizes) -> Iterator[Shapes]:
        shapes = self._substitute(sizes)
        for size, replaced in itertools.product((1, 0), list(dict.fromkeys(sizes.values()))[:_MAX_VARIED_ALONE]):
            yield self._substitute({symbol: size if old == replaced else old for symbol, old in sizes.items()})
        dims = dict.fromkeys(size for shape in self._shapes.values() for size in shape if size in self._broadcast_dims)
        yield from (self._substitute(sizes, {dim: 1}) for dim in list(dims)[:_MAX_VARIED_ALONE])
        # A runtime lets dimensions differ although they share a name.
        longer = self._substitute({symbol: size + 2 for symbol, size in sizes.items()})
        for name in list(shapes)[:_MAX_VARIED_ALONE]:
            batch_rank = int(len(shapes[name]) > 1)
            yield {**shapes, name: shapes[name][:batch_rank] + longer[name][batch_rank:]}

    def _substitute(self, sizes: Sizes, overrides: Mapping[Size, int] = {}) -> Shapes:
        def evaluate(size: Size) -> int:
            size = resolve_dim(overrides.get(size, size))
            return max(size, 0) if isinstance(size, int) else evaluate(size.substitute(sizes.__getitem__))

        return {name: tuple(map(evaluate, shape)) for name, shape in self._shapes.items()}

    def _generate_arrays(self, shapes: Shapes) -> Feed:
        random, feed = np.random.default_rng(0), {}
        for name, shape in shapes.items():
            values = random.normal(size=shape) if self._dtypes[name] in MANTISSA_BITS else random.random(shape) < 0.7
            feed[name] = np.asarray(values, self._dtypes[name])
        return feed


def perturb_feed(feed: Feed, seed: int) -> Feed:
    """Move each finite, nonzero float to one of its two neighbors, as rounding could."""
    random, perturbed = np.random.default_rng(seed), dict(feed)
    for name, x in feed.items():
        if x.dtype.kind == "f":
            neighbors = np.nextafter(x, random.choice([-np.inf, np.inf], x.shape).astype(x.dtype))
            perturbed[name] = np.where(np.isfinite(x) & (x != 0), neighbors, x)
    return perturbed


def _join_names(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_VARIED_ALONE]) + ", ..." * (len(names) > _MAX_VARIED_ALONE)


def _list_symbols(size: Size) -> list[Symbol]:
    return size.symbols if isinstance(size, Dim) else []
