"""Recurrent cells and unrolled layers, for the differential test and the benchmark of the lowerings."""

from functools import partial

from tests.plugins.differential import DTYPES, ONNX_TARGETS, LoweringCase

GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}


def build_layer(
    kind,
    step_count,
    g,
    *,
    batch="b",
    input_size=5,
    hidden_size=12,
    candidate="Tanh",
    resets_first=False,
    computes_weights=False,
    bounds_state=False,
):
    """PyTorch's cells. With `resets_first`, a GRU applies its reset gate before the recurrent product."""

    def project(name, source, size, gate_count=GATE_COUNTS[kind]):
        kernel = g.weight(name, (gate_count * hidden_size, size), 0.0, hidden_size**-0.5)
        kernel = g.Neg(kernel) if computes_weights else kernel
        return g.Gemm(source, kernel, g.weight(f"{name}_bias", (gate_count * hidden_size,)), transB=1)

    def split(total, gate_count=GATE_COUNTS[kind]):
        return [g.Slice(total, [i * hidden_size], [(i + 1) * hidden_size], [1]) for i in range(gate_count)]

    h = g.input("h", [batch, hidden_size])
    h = g.Tanh(h) if bounds_state else h
    c = g.input("c", [batch, hidden_size]) if kind == "LSTM" else None
    for step in range(step_count):
        from_x = project("kernel", g.input(f"x{step}", [batch, input_size]), input_size)
        from_h = project("recurrent_kernel", h, hidden_size, GATE_COUNTS[kind] - resets_first)
        if kind == "LSTM":
            i, f, new, o = split(from_x + from_h)
            c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.op(candidate, new)
            h = g.Sigmoid(o) * g.op(candidate, c)
        elif kind == "GRU":
            (xr, xz, xn), (hr, hz, *hn) = split(from_x), split(from_h, 3 - resets_first)
            r, z = g.Sigmoid(xr + hr), g.Sigmoid(xz + hz)
            reset = project("candidate_kernel", r * h, hidden_size, 1) if resets_first else r * hn[0]
            h = z * h + (1.0 - z) * g.op(candidate, xn + reset)
        else:
            h = g.op(candidate, from_x + from_h)
    return {"final_h": h, "final_c": c} if c else {"final_h": h}


def create_case(kind, step_count, refusal="", **options):
    op, is_portable = kind if step_count > 1 else f"{kind}Cell", "candidate" not in options
    return LoweringCase(
        "_".join([op, *(f"{name}={value}" for name, value in options.items())]),
        op,
        partial(build_layer, kind, step_count, **options),
        refusals=dict.fromkeys(ONNX_TARGETS * bool(refusal), refusal)
        if is_portable
        else {"onnx": "--target onnxruntime"},
        dtypes=DTYPES if is_portable else ("float32",),
        may_raise_if_empty=step_count <= 2,
    )


CASES = [
    create_case("LSTM", 1),
    create_case("LSTM", 2),
    create_case("LSTM", 3),
    create_case("GRU", 1, batch=3, bounds_state=True),
    create_case("GRU", 1, "infinite state", batch=3),
    create_case("GRU", 1, "large batch", resets_first=True, bounds_state=True),
    create_case("GRU", 3, "large batch", input_size=4),
    create_case("GRU", 6),
    create_case("GRU", 6, resets_first=True),
    create_case("GRU", 2, batch=3, computes_weights=True),
    create_case("GRU", 3, batch=3, hidden_size=2),
    create_case("RNN", 3, batch=3),
    create_case("RNN", 3, "slower"),
    *(
        create_case(kind, 3, candidate=name, batch=3, resets_first=kind == "GRU")
        for kind in GATE_COUNTS
        for name in ("Relu", "Softsign")
    ),
]
