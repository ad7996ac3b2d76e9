"""ONNX's LSTM, GRU and RNN as onnxruntime's CPU kernels compute them, special values included."""

from functools import partial
from typing import Literal

import numpy as np

from scopefuse import Array, NativeOp
from scopefuse_rnn.description import Cell, Gate
from scopefuse_rnn.equations import ACTIVATIONS, Activation, run_cell

GATE_ORDER = {
    "LSTM": ("input", "output", "forget", "candidate"),
    "GRU": ("update", "reset", "candidate"),
    "RNN": ("candidate",),
}
_CANONICAL_ORDER = ("input", "forget", "update", "reset", "candidate", "output")
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_DEFAULT_CLIP = float(np.finfo(np.float32).max)


def _list_activations(kind: str, native: NativeOp, direction_count: int) -> list[Activation]:
    """Raises for Relu, which loses NaN in some gates only, and for the activations that no lowering emits."""
    alphas, betas = (iter(native.get(f"activation_{name}", ())) for name in ("alpha", "beta"))

    def create_activation(name: str) -> Activation:
        if name in ("Sigmoid", "Tanh", "Softsign"):
            return ACTIVATIONS[name.lower()]
        alpha, beta = next(alphas), next(betas) if name in ("Affine", "HardSigmoid") else 0.0
        functions: dict[str, Activation] = {
            "Affine": lambda x: alpha * x + beta,
            "Elu": lambda x: np.where(x > 0, x, alpha * np.expm1(x)),
            "HardSigmoid": lambda x: np.fmin(np.fmax(alpha * x + beta, 0), 1),
            "LeakyRelu": lambda x: np.where(x > 0, x, alpha * x),
        }
        return functions[name]

    return [create_activation(name) for name in native.get("activations", _DEFAULT_ACTIVATIONS[kind] * direction_count)]


def _activate_clipped(activate: Activation, limit: float, loses_nan: bool, x: Array) -> Array:
    return activate(np.maximum((np.fmin if loses_nan else np.minimum)(x, limit), -limit))


def evaluate_kernel(
    kind: Literal["LSTM", "GRU", "RNN"], native: NativeOp, x: Array, *operands: Array | None
) -> list[Array]:
    """Return the sequence and the final states. Raises `ValueError` where the kernel aborts or is undefined."""
    kernels, recurrent_kernels, biases, lengths, *initial, peepholes = (*operands, *[None] * 7)[:7]
    assert kernels is not None and recurrent_kernels is not None
    if native.get("layout") or native.get("input_forget"):
        raise ValueError(f"{kind} has no reference with layout=1 or input_forget=1")
    if kind != "RNN" and not (x.shape[1] and (len(x) or lengths is not None)):
        raise ValueError(f"{kind} aborts or is undefined on an input of shape {x.shape}")
    lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
    is_valid = np.arange(len(x))[:, None, None] < lengths[:, None]
    activations = _list_activations(kind, native, len(kernels))
    names, hidden_size, results = GATE_ORDER[kind], recurrent_kernels.shape[2], []
    for index in range(len(kernels)):
        weights = (tensor[index].reshape(len(names), hidden_size, -1).mT for tensor in (kernels, recurrent_kernels))
        bias = np.zeros((2, len(names))) if biases is None else biases[index].reshape(2, len(names), -1)
        diagonals = [*([] if peepholes is None else peepholes[index].reshape(3, -1)), *[None] * 4]
        parts = zip(names, *weights, *bias, diagonals, strict=False)
        gates = {name: Gate(name, w, r, (wb,), (rb,), peephole=p) for name, w, r, wb, rb, p in parts}
        ordered = tuple(gates[name] for name in _CANONICAL_ORDER if name in gates)
        count = len(_DEFAULT_ACTIVATIONS[kind])
        functions = activations[index * count :][:count]
        # The code that adds the bias clips NaN to the upper limit.
        limit = native.get("clip", np.inf if kind == "RNN" else _DEFAULT_CLIP)
        loses_nan = kind != "RNN" and biases is not None
        functions[:2] = (partial(_activate_clipped, function, limit, loses_nan) for function in functions[:2])
        sequence, state = run_cell(
            Cell(kind, ordered, (), bool(native.get("linear_before_reset"))),
            x,
            [None if part is None else part[index] for part in initial],
            is_valid,
            reverse=index > 0 or native.get("direction") == "reverse",
            activations=functions,
        )
        results.append([np.where(is_valid, sequence, 0.0), *(np.where(is_valid.any(0), part, 0.0) for part in state)])
    return [np.stack(outputs, -3) for outputs in zip(*results, strict=True)]
