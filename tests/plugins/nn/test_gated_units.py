"""SwiGLU, GeGLU and GatedRMSNorm."""

import numpy as np
import pytest

import scopefuse
from scopefuse.testing import assert_fuses, assert_refuses, build
from scopefuse_nn.gated_units import GatedRMSNorm, GeGLU, SwiGLU

SHAPE = ("batch", 3, 16)
SCALE = np.linspace(0.5, 1.5, 16)


def apply_silu(x):
    return x * x.sigmoid()


def apply_gelu(x):
    return x * 0.5 * (1 + (x / np.sqrt(2)).erf())


def apply_rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * SCALE


def take_columns(x, start, end, step=1):
    return x.slice(starts=[start], ends=[end], axes=[-1], steps=[step])


def list_fused_types(model):
    return [fusion.result.op for fusion in scopefuse.fuse(model, target="function").report.fusions]


@pytest.mark.parametrize("tested, activate", [(SwiGLU, apply_silu), (GeGLU, apply_gelu)])
def test_fuses_two_tensors(tested, activate):
    model = build(lambda gate, up: up * activate(gate), gate=SHAPE, up=SHAPE)
    (result,) = assert_fuses(tested, model, after=["silu", "gelu"], target="function")
    assert not result.attrs["up_first"]


@pytest.mark.parametrize("up_first", [False, True])
def test_fuses_halves_of_one_tensor(up_first):
    def compute(x):
        gate, up = (take_columns(x, 0, 8), take_columns(x, 8, 16))[:: -1 if up_first else 1]
        return apply_silu(gate) * up

    (result,) = assert_fuses(SwiGLU, build(compute, x=SHAPE), after=["silu"], target="function")
    assert (result.attrs["up_first"], len(result.nodes)) == (up_first, 4)


def test_interleaved_columns_stay_outside():
    model = build(lambda x: apply_silu(take_columns(x, 0, 16, 2)) * take_columns(x, 1, 16, 2), x=SHAPE)
    (result,) = assert_fuses(SwiGLU, model, after=["silu"], target="function")
    assert len(result.nodes) == 2


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, other: apply_silu(x) * SCALE + other,
        lambda x, other: apply_silu(x) * other.mean(1, keepdims=True),
        lambda x, other: [(activated := apply_silu(x)) * other, activated],
    ],
    ids=["weight", "broadcast", "shared activation"],
)
def test_refuses_other_products(compute):
    assert_refuses(SwiGLU, build(compute, x=SHAPE, other=SHAPE), after=["silu"])


@pytest.mark.parametrize("activation, activate", [("silu", apply_silu), ("sigmoid", lambda x: x.sigmoid())])
def test_fuses_gated_rms_norm(activation, activate):
    model = build(lambda x, gate: apply_rms_norm(x) * activate(gate), x=SHAPE, gate=SHAPE)
    (result,) = assert_fuses(GatedRMSNorm, model, after=["silu", "rms_norm"], target="function")
    assert result.attrs["activation"] == activation
    assert "SwiGLU" not in list_fused_types(model)


def test_gate_before_norm_is_swiglu():
    model = build(lambda x, gate: apply_rms_norm(x * apply_silu(gate)), x=SHAPE, gate=SHAPE)
    assert sorted(list_fused_types(model)) == ["RMSNorm", "Silu", "SwiGLU"]
