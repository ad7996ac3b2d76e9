"""Attention and RoPE as primitive ops, for the differential test of the lowerings."""

from functools import partial

import numpy as np

from tests.plugins.differential import DTYPES, STANDARD_TARGET, LoweringCase
from tests.plugins.nn import decoders, test_rope
from tests.plugins.nn.test_attention_guards import add_keep, add_qkv, attend, attend_to_self, project, repeat_heads

NARROW = ("float32", "float16")
# Between saturated scores, a soft cap magnifies the float16 rounding of large queries beyond the tolerance.
DTYPES_BY_NAME = {"unmasked": DTYPES, "halves": DTYPES, "soft_cap": ("float32",)}


def get_lowest(g):
    return float(np.finfo(g.dtype).min)


def add_padding(g, fill):
    return lambda scores: scores + g.Where(add_keep(g), 0.0, fill)


def build_self_attention(create_mask, g, *, guards_nan=False):
    return attend_to_self(g, g.input("x", ["b", "s", 16]), create_mask(g), guards_nan=guards_nan)


def build_biased_attention(g, *, guards_nan):
    return attend(g, *add_qkv(g), lambda scores: scores + g.input("bias", ["b", 1, "t", "s"]), guards_nan=guards_nan)


def build_grouped_attention(g, *, has_cache=False, softcap=None):
    x = g.input("x", ["b", "t", 16])
    q, k, v = g.Concat(project(g, x, "q0"), project(g, x, "q1"), axis=1), project(g, x, "k"), project(g, x, "v")
    if has_cache:
        k, v = (
            g.Concat(g.input(name, ["b", 2, "past", 8]), new, axis=2) for name, new in (("past_k", k), ("past_v", v))
        )
    on_scores = (lambda scores: g.Tanh(scores / softcap) * softcap) if softcap else lambda scores: scores
    return attend(g, q, repeat_heads(g, k), repeat_heads(g, v), on_scores)


def build_rope(decomposition, shape, table_shape, g):
    return decomposition(g, g.input("x", shape), g.input("angles", [*table_shape, 4]), 8)


ATTENTION_GRAPHS = {
    "unmasked": partial(build_self_attention, lambda g: lambda scores: scores),
    "finite_bias": partial(build_self_attention, lambda g: add_padding(g, get_lowest(g))),
    "infinite_bias": partial(build_self_attention, lambda g: add_padding(g, -np.inf)),
    "guarded_infinite_bias": partial(build_self_attention, lambda g: add_padding(g, -np.inf), guards_nan=True),
    "select": partial(build_self_attention, lambda g: lambda scores: g.Where(add_keep(g), scores, get_lowest(g))),
    "finite_select": partial(build_self_attention, lambda g: lambda scores: g.Where(add_keep(g), scores, -1e4)),
    "input_bias": partial(build_biased_attention, guards_nan=False),
    "guarded_input_bias": partial(build_biased_attention, guards_nan=True),
    "grouped": build_grouped_attention,
    "grouped_cache": partial(build_grouped_attention, has_cache=True),
    "soft_cap": partial(build_grouped_attention, softcap=2.0),
}
ROPE_GRAPHS = {
    "halves": partial(build_rope, test_rope.rotate_halves, ["b", 2, "t", 8], ["t"]),
    "interleaved": partial(build_rope, test_rope.rotate_interleaved, ["b", "t", 2, 8], ["b", "t", 1]),
    "pairs": partial(build_rope, test_rope.rotate_half_pairs, ["b", "t", 8], [1, "t"]),
}
CASES = [
    LoweringCase(f"{op.lower()}_{name}", op, build, dtypes=DTYPES_BY_NAME.get(name, NARROW), may_raise_if_empty=True)
    for op, graphs in (("Attention", ATTENTION_GRAPHS), ("RoPE", ROPE_GRAPHS))
    for name, build in graphs.items()
]
CASES += [
    LoweringCase(
        "attention_standard",
        "Attention",
        ATTENTION_GRAPHS["guarded_input_bias"],
        targets=(STANDARD_TARGET,),
        dtypes=("float32",),
        may_raise_if_empty=True,
    )
]
CASES += [
    LoweringCase(
        f"attention_decoder_{name}",
        "Attention",
        partial(decoders.build_decoder, **options),
        dtypes=("float32",),
        sizes={"b": 1, "t": 260, "past": 2, "total": 262},
        fixed_dims=("total",),
        may_raise_if_empty=True,
        adjust_feed=decoders.fit_mask_to_tokens,
    )
    for name, options in {"plain": {}, "nan_guard": {"guards_nan": True, "fill": -np.inf}}.items()
]
