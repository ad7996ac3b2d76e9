"""Verifying a LinearAttention region on inputs that keep the recurrence stable, with fewer and narrower heads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scopefuse import (
    Array,
    Attributes,
    Port,
    Refusal,
    Region,
    Trials,
    find_first_verified,
    generate_random_values,
    require,
)
from scopefuse_nn.linear_attention.definition import (
    BETA,
    DECAY,
    KEY,
    QUERY,
    STATE,
    VALUE,
    Layout,
    linear_attention,
    to_token_major,
)
from scopefuse_nn.linear_attention.evaluation import Inputs, SizedEvaluator

_MAX_UNSHRUNK_SIZE = 7
_SHRUNK_FEATURE_SIZES = (3, 5)
_UNCHUNKED_LENGTHS = (11, 6)
_MAX_BATCHED_LENGTH = 256
# Of query, key, value, state, decay and beta. Keys are also divided by the root of their size.
_SCALES = ((1, 0.7, 1, 1, 0.1, 0.5), (1e-7, 0.7, 1e5, 1e5, 2, 1), (1e5, 1e-4, 1e-7, 1e-13, 1e-3, 30))


@dataclass(frozen=True)
class TestSizes:
    """Assigns sizes to the axes of a layer's inputs. `static` maps the sizes that shrink."""

    layout: Layout
    static: dict[int, int]
    batch_size: int
    length: int

    def get_shape(self, port: Port) -> tuple[int, ...]:
        sizes = [self.batch_size, *[self.length] * (port.rank - 1)]
        shape = [
            self.static.get(size, size) if isinstance(size, int) else sizes[i] for i, size in enumerate(port.shape)
        ]
        return Trials.check_input_size(shape, port)


def list_lengths(chunk_size: int, chunk_count: int) -> Sequence[int]:
    """Return dynamic lengths that the original accepts: within its last chunk, at its end and at its start."""
    if not chunk_count:
        return (*_UNCHUNKED_LENGTHS, 1)
    end = chunk_size * chunk_count
    return end - chunk_size // 3, end, end - chunk_size + 1


def list_test_sizes(tensors: Sequence[Port], layout: Layout, length: int) -> Iterator[TestSizes]:
    """Yield ever larger sizes for query, key and value. They shrink by value, so an equal chunk size prevents it."""
    static_length = tensors[0].shape[layout.index("t")] if "t" in layout else 1
    length = static_length if isinstance(static_length, int) else length
    shapes = [port.shape for port in tensors]
    head_counts = sorted({size for shape in shapes if isinstance(size := shape[layout.index("h")], int)})
    widths = sorted({size for shape in shapes if isinstance(size := shape[-1], int)})
    heads = {count: 2 * count // head_counts[0] for count in head_counts if head_counts[0] > 2}
    features = dict(zip(widths, _SHRUNK_FEATURE_SIZES, strict=False))
    tried = []
    for mapping in (features | heads, heads, features, {}):
        static = {old: new for old, new in mapping.items() if old > _MAX_UNSHRUNK_SIZE and old != length}
        if static not in tried:
            tried.append(static)
            yield TestSizes(layout, static, 3 if length <= _MAX_BATCHED_LENGTH else 1, length)


def draw_inputs(ports: Sequence[Port | None], sizes: TestSizes, case_index: int) -> Inputs:
    arrays: list[Array | None] = []
    for index, (port, scale) in enumerate(zip(ports, _SCALES[case_index], strict=False)):
        values = generate_random_values(sizes.get_shape(port) if port else (), case_index * len(ports) + index)
        if index == KEY:
            values = values / math.sqrt(values.shape[-1])
        elif index in (DECAY, BETA):
            values = np.abs(np.tanh(values)) * (-1 if index == DECAY else 1)
        arrays.append(values * scale if port else None)
    return arrays


def _run_original(evaluator: SizedEvaluator, arrays: Inputs) -> list[Array] | None:
    """Return the outputs of the original nodes, or None if one of them raises an error."""
    try:
        values = evaluator.trace(arrays)
    except Refusal as refusal:
        if refusal.__cause__ is None:
            raise
        return None
    return [values[port] for port in evaluator.region.outputs]


def _run_beyond_chunks(
    evaluator: SizedEvaluator, ports: Sequence[Port | None], sizes: TestSizes, attrs: Attributes
) -> tuple[Inputs, Array] | None:
    """Return inputs that are longer than the unrolled chunks and the original's output, if it accepts any."""
    unrolled_length = attrs["chunk_size"] * attrs["chunk_count"]
    # An original that reshapes its output to the unrolled length accepts only multiples of it.
    for length in (unrolled_length + 2, 2 * unrolled_length) if unrolled_length else ():
        arrays = draw_inputs(ports, replace(sizes, batch_size=1, length=length), 0)
        if outputs := _run_original(evaluator, arrays):
            return arrays, outputs[0]
    return None


def _matches_on_zero_decay(
    evaluator: SizedEvaluator, ports: Sequence[Port | None], sizes: TestSizes, attrs: Attributes
) -> bool:
    """Return whether decays of -inf give NaN in the same positions as under `attrs`, at the end of a chunk too."""
    length = attrs["chunk_size"] * attrs["chunk_count"] or sizes.length
    arrays = draw_inputs(ports, replace(sizes, length=length), 0)
    if len(arrays) <= BETA or arrays[BETA] is None or (decay := arrays[DECAY]) is None:
        return True
    decay = to_token_major(decay, attrs["layout"])
    chunk_end = min(attrs["chunk_size"], length) - 1 if attrs["chunk_size"] > 0 else -1
    first_row = (0,) * (decay.ndim - 3)
    decay[0, chunk_end, 0, *first_row] = decay[-1, -1, -1, *first_row] = -np.inf
    with np.errstate(all="ignore"):
        expected = linear_attention(*arrays, **attrs)  # type: ignore[arg-type]
    pairs = zip(_run_original(evaluator, arrays) or [np.empty(0)], expected, strict=False)
    return all(np.array_equal(np.isfinite(x), np.isfinite(y)) for x, y in pairs)


def probe_chunks(
    evaluator: SizedEvaluator, ports: Sequence[Port | None], sizes: TestSizes, attrs: Attributes
) -> Attributes:
    """Return the attributes that describe the original beyond its unrolled chunks, and on a decay of -inf."""
    found = {}
    if excess := _run_beyond_chunks(evaluator, ports, sizes, attrs):
        found = {"truncates": True} | ({"folds_into_batch": True} if len(excess[1]) > 1 else {})
    return found if _matches_on_zero_decay(evaluator, ports, sizes, attrs) else found | {"delays_nan": True}


def check_region(region: Region, attrs: Attributes) -> None:
    """Refuse unless `region` is a LinearAttention with `attrs`, at every kind of length that it accepts."""
    evaluator, ports = SizedEvaluator(region.inputs, region.outputs), region.inputs
    lengths = list_lengths(attrs["chunk_size"], attrs["chunk_count"])
    tensors = list(filter(None, ports[: VALUE + 1]))
    is_dynamic = "t" in attrs["layout"] and not isinstance(tensors[0].shape[attrs["layout"].index("t")], int)
    for port in evaluator.region.live_ins if is_dynamic and not attrs["chunk_count"] else ():
        is_table = port.facts.weight and not port.facts.known and port not in evaluator.region.inputs
        require(not is_table, f"short sequences would test only a part of the constant {port}", at=port.node)

    special = [QUERY, KEY, VALUE, STATE, DECAY, BETA]
    if attrs["chunk_size"] and len(ports) <= BETA:
        # Without the delta rule, how far a chunk's products spread NaN depends on their masks. No lowering applies.
        special = [QUERY, STATE]

    def evaluate(arrays: Inputs) -> list[Array]:
        return linear_attention(*arrays, **attrs)  # type: ignore[arg-type]

    def verify_at(first: TestSizes) -> None:
        batch_sizes = (first.batch_size, 1, min(first.batch_size, 2))
        all_sizes = [replace(first, batch_size=b, length=t) for b, t in zip(batch_sizes, lengths, strict=True)]
        cases = [draw_inputs(ports, sizes, index) for index, sizes in enumerate(all_sizes)]
        evaluator.trace(cases[0])
        if excess := _run_beyond_chunks(evaluator, ports, first, attrs):
            cases.append(excess[0])
        is_same = not attrs["chunk_size"] or _matches_on_zero_decay(evaluator, ports, first, attrs)
        require(is_same, "differs from LinearAttention on a decay of -inf", at=region.outputs[0].node)
        evaluator.verify("LinearAttention", evaluate, cases, special)

    find_first_verified(verify_at, zip(list_test_sizes(tensors, attrs["layout"], lengths[0])))
