"""Self-attention with its packed projection, as com.microsoft.Attention.

The kernel adds the bias and splits the heads in one pass. In a half type, it then runs cuDNN or flash attention.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scopefuse import OnnxBuilder, OpCategory, Port, Refusal, broadcast_parts, require, resolve_dim
from scopefuse_nn.attention.causal_mask import CausalMask
from scopefuse_nn.attention.decoder_operands import DecoderOperands
from scopefuse_nn.attention.definition import LOWEST, AttentionAttributes
from scopefuse_nn.attention.layouts import split_axes
from scopefuse_nn.attention.mask_analysis import MaskTerms, analyze_mask, declare_mask_terms
from scopefuse_nn.attention.masking import Step, create_steps
from scopefuse_nn.attention.operands import get_score_sizes
from scopefuse_nn.size_analysis import has_data_dependent_shape
from scopefuse_runtimes.cuda.hazards import are_scores_bounded, constrain_to_bounded, constrain_to_finite, emit_nan_term
from scopefuse_runtimes.onnxruntime import DOMAIN

_LOWEST = {"float16": -65504.0, "bfloat16": -3.3895313892515355e38, "float32": LOWEST}


class KernelMask(NamedTuple):
    lengths: Port | None = None
    bias: Port | None = None
    sample_factor: Port | None = None
    is_causal: bool = False


class Projection(NamedTuple):
    x: Port
    weight: Port
    bias: Port | None


def _match_projection(packed: Port) -> Projection:
    """Match `x @ weight + bias`, or the same as a Gemm between two reshapes."""
    node, bias = packed.node, None
    if node.op == "add":
        product, bias = sorted(node.operands, key=lambda operand: operand.facts.weight or operand.facts.known)
        node = product.node
    elif node.kind is OpCategory.RESHAPE:
        node = node.operands[0].node
    is_plain = all(value == (1 if name in ("alpha", "beta") else 0) for name, value in node.arguments.items())
    require(node.op in ("matmul", "gemm") and is_plain, "its queries, keys and values are not one matrix product")
    x, weight, *addend = node.operands
    require(not (addend and bias), "its projection has two biases")
    x = x.node.operands[0] if x.node.kind is OpCategory.RESHAPE and node.op == "gemm" else x
    projection = Projection(x, weight, next(iter(addend), bias))
    shapes = [port.facts.shape for port in (packed, *filter(None, projection))]
    is_vector_bias = not projection.bias or projection.bias.facts.shape == packed.shape[-1:]
    is_matrix = None not in shapes and x.rank == 3 and weight.shape == (x.shape[-1], packed.shape[-1])
    require(is_matrix and is_vector_bias, "its projection is not a matrix and a vector")
    return projection


def _reduce_masks(b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes) -> tuple[Step, MaskTerms] | None:
    """Return the one step that masks any score, with its terms."""
    sizes, masks = get_score_sizes(inputs, attrs), []
    steps = create_steps(inputs, attrs)
    index = attrs["steps"].index("softmax")
    require(list(attrs["steps"][index + 1 :]) in ([], ["zero_nan"]), "the probabilities are masked")
    for step in steps[:index]:
        if not step.mask or not (terms := analyze_mask(b, step, sizes)):
            raise Refusal("a mask does not reduce to causal and padding terms")
        declare_mask_terms(b, step.mask, terms)
        masks += [] if terms.keeps_all else [(step, terms)]
    require(len(masks) <= 1, "it has several masks")
    return next(iter(masks), None)


class ProjectedAttention:
    def __init__(self, b: OnnxBuilder, inputs: Sequence[Port], attrs: AttentionAttributes) -> None:
        self._b, self._attrs, self._qkv = b, attrs, inputs[:3]
        self._operands = operands = DecoderOperands(b, inputs, attrs)
        require(not attrs["softcap"] and not operands.cache and operands.group == 1, "it is not plain self-attention")
        operands.absorb_packing()
        if operands.packed is None:
            raise Refusal("its queries, keys and values are not parts of one tensor")
        self._projection = projection = _match_projection(operands.packed)
        require(not has_data_dependent_shape(b, projection.x), "a size depends on the data")
        self._mask = _reduce_masks(b, inputs, attrs)
        self._zeroes_nan = "zero_nan" in attrs["steps"]
        if self._zeroes_nan:
            self._constrain_projection()

    def _constrain_projection(self) -> None:
        """With finite weights, a token is NaN in its query or key only if it is in its value too."""
        constrain_to_bounded(self._b, self._projection)
        constrain_to_finite(self._b, self._projection[1:])

    def emit(self) -> Port:
        b, operands, (x, weight, bias) = self._b, self._operands, self._projection
        mask = self._emit_mask(*self._mask) if self._mask else KernelMask()
        bias = bias or b.constant(np.zeros(operands.kv_heads * operands.head_size * 3), x.dtype)
        attrs = {"num_heads": operands.kv_heads, "scale": self._attrs["scale"], "unidirectional": int(mask.is_causal)}
        y = b.op("Attention", x, weight, bias, mask.lengths, None, mask.bias, domain=DOMAIN, **attrs)
        operands.declare_sources(dict(zip(map(resolve_dim, x.shape), (b.size(x, 0), b.size(x, 1)), strict=False)))
        for port in self._qkv:
            b.derive_input(port, list(filter(None, self._projection)))
        y = b.op("Mul", y, mask.sample_factor) if mask.sample_factor else y
        y = b.op("Add", y, emit_nan_term(b, x)) if mask.lengths or mask.is_causal else y
        y = operands.converter.convert(y, operands.resolve("b t hge"), self._attrs["output_layouts"][0])
        return b.cast(y, b.site.outputs[0].dtype)

    def _emit_mask(self, step: Step, terms: MaskTerms) -> KernelMask:
        b, padding = self._b, terms.padding
        require(terms.lower is None and (terms.is_causal or terms.upper is None), "the kernel has no window")
        is_prefix = not terms.is_padded or (padding is not None and padding.assumption == "right-padded")
        if not is_prefix or not are_scores_bounded(self._operands.qkv, terms.fill):
            require(terms.upper is None, "whether the causal kernel is exact depends on the inputs")
            return self._emit_padding_bias(step, terms)
        self._constrain_projection()
        lengths = None
        if terms.is_padded:
            lengths = b.reduce("ReduceSum", b.cast(self._emit_kept_keys(terms), "int32"), [1], keepdims=False)
        return KernelMask(lengths, is_causal=terms.upper is not None)

    def _emit_kept_keys(self, terms: MaskTerms) -> Port:
        """Return whether each key is kept, as [batch, keys]."""
        b, x, padding = self._b, self._projection.x, terms.padding
        mask = CausalMask(b, terms, x, None, allows_buffer=False)
        assert padding and mask.kept_keys
        if not padding.broadcasts and padding.key_axis:
            return mask.kept_keys
        output_sizes = dict(
            zip(split_axes(self._attrs["output_layouts"][0]), b.site.outputs[0].shape or (), strict=False)
        )
        has_own_batch = broadcast_parts(output_sizes.get("b", 1)) <= {1, *broadcast_parts(x.shape[0])}
        require(has_own_batch and not padding.sizes_band, "the mask can broadcast the queries")
        return b.op("Expand", mask.kept_keys, b.sizes([mask.batch_size, mask.query_count]))

    def _emit_padding_bias(self, step: Step, terms: MaskTerms) -> KernelMask:
        """cuDNN takes a bias as it is, but not one of -inf throughout: a sample without keys gets a factor instead."""
        b, x, fill = self._b, self._projection.x, terms.fill
        require(step.name == "add", "a select is no sum, and the kernel has only a bias")
        require(fill == -math.inf or fill >= _LOWEST[str(x.dtype)], f"{x.dtype} cannot hold the fill {fill:g}")
        kept, sample_factor = b.unsqueeze(self._emit_kept_keys(terms), [1]), None
        if fill == -math.inf:
            has_keys = b.cast(b.reduce("ReduceMax", b.cast(kept, "int32"), [2]), "bool")
            kept = b.op("Or", kept, b.op("Not", has_keys))
            factors = (b.constant(value, x.dtype) for value in (1, 0 if self._zeroes_nan else np.nan))
            sample_factor = b.op("Where", has_keys, *factors)
        bias = b.op("Where", b.unsqueeze(kept, [1]), b.constant(0, x.dtype), b.constant(fill, x.dtype))
        return KernelMask(bias=b.expand(bias, [1, 1, b.size(x, 1), 1]), sample_factor=sample_factor)
