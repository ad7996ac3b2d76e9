"""Keys and values whose heads are repeated once for several layers, so that no layer's region has the repetition."""

from collections.abc import Sequence
from typing import NamedTuple

from scopefuse import AxisFactor, AxisFactorization, Node, OnnxBuilder, OpCategory, Port, Refusal, trace_producers
from scopefuse_nn.attention.contractions import match_scaling
from scopefuse_nn.attention.definition import AttentionAttributes
from scopefuse_nn.attention.layouts import split_axes
from scopefuse_nn.attention.matching import preserves_values


class Repetition(NamedTuple):
    source: Port
    layout: str
    head_letters: str
    """The factors of the repeated head axis: `hg` or `gh`."""
    group_size: int
    scale: float


def skip_head_repetition(
    b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes
) -> tuple[Sequence[Port], AttentionAttributes]:
    """Return the same layer with grouped heads, reading the keys and values before their repetition, if it has one."""
    if "g" in attrs["sizes"] or "h" not in attrs["sizes"]:
        return inputs, attrs
    k, v = (_find_repetition(inputs[index], attrs["layouts"][index]) for index in (1, 2))
    if not k or not v or (k.head_letters, k.group_size, 1) != (v.head_letters, v.group_size, v.scale):
        return inputs, attrs
    for port, repetition in zip(inputs[1:3], (k, v), strict=True):
        b.derive_input(port, [repetition.source])
    q_layout, _, _, *mask_layouts = (layout.replace("h", k.head_letters) for layout in attrs["layouts"])
    grouped = attrs.copy()
    grouped["layouts"] = [q_layout, k.layout, v.layout, *mask_layouts]
    grouped["output_layouts"] = [layout.replace("h", k.head_letters) for layout in attrs["output_layouts"]]
    grouped["sizes"] = {**attrs["sizes"], "h": attrs["sizes"]["h"] // k.group_size, "g": k.group_size}
    grouped["scale"] *= k.scale
    return [inputs[0], k.source, v.source, *inputs[3:]], grouped


def _find_repetition(x: Port, layout: str) -> Repetition | None:
    def is_transparent(node: Node) -> bool:
        return preserves_values(node) or (match_scaling(node) or (1,))[0] == 0

    chain = trace_producers(x, is_transparent)
    repeats = [index for index, port in enumerate(chain[:-1]) if port.node.kind is OpCategory.REPEAT]
    if not repeats:
        return None
    nodes, source = [port.node for port in chain[repeats[0] :: -1]], chain[repeats[0] + 1]
    try:
        factors = AxisFactorization(nodes)
    except Refusal:
        return None
    source_axes = factors.of(source)
    kept = {factor for axis in source_axes for factor in axis}
    letters: dict[AxisFactor, str] = {}
    for word, axis in zip(split_axes(layout), factors.of(x), strict=True):
        names = "".join("h" if factor in kept else "g" for factor in axis) if word == "h" else word
        if len(names) != len(axis) or len(set(names)) != len(names):
            return None
        letters.update(zip(axis, names, strict=True))
    repeated = [factor for factor in letters if factor not in kept]
    if [letters[factor] for factor in repeated] != ["g"] or not isinstance(group_size := repeated[0].size, int):
        return None
    scale = 1.0
    for node in nodes:
        scale *= (match_scaling(node) or (0, 1.0))[1]
    source_layout = " ".join("".join(letters[factor] for factor in axis) or "1" for axis in source_axes)
    head_letters = "".join(letter for letter in letters.values() if letter in "hg")
    return Repetition(source, source_layout, head_letters, group_size, scale)
