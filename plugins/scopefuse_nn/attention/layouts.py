"""Tensor layouts as short strings.

A layout has a word per axis and a letter per factor, major first: `b t hd` is batch, queries, and heads times head
size. `1` is an axis of size one. `sizes` gives the letters whose size is static.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby

import numpy as np

from scopefuse import Array, OnnxBuilder, Port

Sizes = Mapping[str, int]


def split_axes(layout: str) -> list[str]:
    return [word.replace("1", "") for word in layout.split()]


@cache
def get_letters(layout: str) -> str:
    return "".join(split_axes(layout))


@cache
def filter_letters(order: str, present: str) -> str:
    return "".join(letter for letter in order if letter in present)


def drop_letters(layout: str, role: str) -> str:
    """Return the layout of a tensor that is reduced over the letters of `role`, keeping the rank."""
    return " ".join("".join(letter for letter in word if letter not in role) or "1" for word in split_axes(layout))


def unpack_layout(x: Array, layout: str, order: str, sizes: Sizes) -> Array:
    """x with an axis for each letter of `order`, of size one where x does not have it."""
    size: dict[str, int] = {}
    for word, total in zip(split_axes(layout), x.shape, strict=True):
        static = math.prod(sizes.get(letter, 1) for letter in word)
        size |= {letter: total if letter == word else sizes.get(letter, total // static) for letter in word}
    source_letters = get_letters(layout)
    moved = x.reshape([size[letter] for letter in source_letters]).transpose(
        [source_letters.index(letter) for letter in filter_letters(order, source_letters)]
    )
    return moved.reshape([size.get(letter, 1) for letter in order])


def pack_layout(x: Array, order: str, layout: str) -> Array:
    """The inverse of `unpack_layout`."""
    size = dict(zip(order, x.shape, strict=True))
    moved = np.einsum(f"{order}->{get_letters(layout)}", x)
    return np.reshape(moved, [math.prod(size[letter] for letter in word) for word in split_axes(layout)])


class LayoutConverter:
    """Converts ONNX tensors between layouts with the fewest ops."""

    def __init__(self, b: OnnxBuilder, sizes: Sizes, tensors: Sequence[tuple[Port, str]]) -> None:
        """Dynamic sizes are read from `tensors`, the earliest that has them."""
        self._b = b
        self._sizes = sizes
        self._tensors = tensors

    def get_size(self, word: str, first: tuple[Port, str] | None = None) -> int | Port:
        """The product of some letters' sizes."""
        size: int | Port = math.prod(self._sizes.get(letter, 1) for letter in word)
        for letter in self._get_dynamic_letters(word):
            x, axis, axis_word = next(
                (x, axis, axis_word)
                for x, layout in filter(None, (first, *self._tensors))
                for axis, axis_word in enumerate(split_axes(layout))
                if self._get_dynamic_letters(axis_word) == letter
            )
            if axis_word == word:
                return self._b.size(x, axis)
            part = self._scale_size("Div", self._b.size(x, axis), self.get_size(axis_word.replace(letter, "")))
            size = self._scale_size("Mul", part, size)
        return size

    def convert(self, x: Port, source: str, target: str, *, broadcasts: bool = False) -> Port:
        """Repeat x over the letters that it does not have. If it `broadcasts`, a missing axis keeps size 1."""
        b, source_letters, origin = self._b, get_letters(source), (x, source)
        target_axes = [
            word if filter_letters(word, source_letters) or not broadcasts else "" for word in split_axes(target)
        ]
        blocks = _find_blocks(split_axes(source), target_axes)
        current, ordered = split_axes(source), sorted(blocks, key="".join(target_axes).index)
        if ordered != blocks:
            if not set(current) <= {*blocks, ""}:
                x, current = self._regroup(x, current, blocks, origin), blocks
            following = iter(ordered)
            order = [current.index(next(following)) if word else axis for axis, word in enumerate(current)]
            x, current = b.transpose(x, order), [current[axis] for axis in order]
        if "".join(target_axes) != "".join(current):
            runs = ["".join(run) for word in target_axes for _, run in groupby(word, source_letters.__contains__)]
            x = self._regroup(x, current, [filter_letters(run, source_letters) for run in runs], origin)
            x = b.expand(x, [1 if filter_letters(run, source_letters) else self.get_size(run) for run in runs])
            current = runs
        return self._regroup(x, current, target_axes, origin)

    def move_unit_axis(self, x: Port, source: str, target: str, letter: str) -> Port | None:
        """Convert x by a Reshape, given that `letter` has size 1 at run time. Return None if other letters move."""
        if get_letters(source).replace(letter, "") != get_letters(target).replace(letter, ""):
            return None
        return self._regroup(x, split_axes(source), split_axes(target), (x, source))

    def _regroup(self, x: Port, current: list[str], target_axes: list[str], origin: tuple[Port, str]) -> Port:
        if current == target_axes:
            return x
        for axis, word in enumerate(target_axes):
            if not word and target_axes[:axis] + target_axes[axis + 1 :] == current:
                return self._b.unsqueeze(x, [axis])
        dynamic_axes = [axis for axis, word in enumerate(target_axes) if self._get_dynamic_letters(word)]
        changed_axes = [axis for axis in dynamic_axes if current[axis : axis + 1] != [target_axes[axis]]]
        # In a Reshape, 0 copies a size and a single -1 is inferred, so neither needs a Shape node.
        implicit = {axis: 0 for axis in dynamic_axes if axis not in changed_axes}
        implicit |= dict.fromkeys(changed_axes if len(changed_axes) == 1 else (), -1)
        sizes = [implicit[i] if i in implicit else self.get_size(word, origin) for i, word in enumerate(target_axes)]
        return self._b.reshape(x, sizes)

    def _get_dynamic_letters(self, word: str) -> str:
        return "".join(letter for letter in word if letter not in self._sizes)

    def _scale_size(self, op: str, size: int | Port, factor: int | Port) -> int | Port:
        if isinstance(size, int) and isinstance(factor, int):
            return size * factor if op == "Mul" else size // factor
        return size if factor == 1 else self._b.op(op, self._b.sizes([size]), self._b.sizes([factor]))


def _find_blocks(source: list[str], target: list[str]) -> list[str]:
    """The longest runs of letters that stay together."""
    blocks: list[str] = []
    for word in source:
        for index, letter in enumerate(word):
            if index and any(blocks[-1] + letter in other for other in target):
                blocks[-1] += letter
            else:
                blocks.append(letter)
    return blocks


@cache
def is_reordered(source: str, target: str) -> bool:
    return get_letters(source) != filter_letters(get_letters(target), source)
