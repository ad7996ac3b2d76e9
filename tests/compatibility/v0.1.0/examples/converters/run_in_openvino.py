"""Fuse a model, and let OpenVINO compile the result from memory."""

import sys
from collections import Counter

import scopefuse

# Importing openvino sends a usage event, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None


def compile_model(path):
    """Returns the compiled model, and how many of each op OpenVINO read."""
    import openvino

    core = openvino.Core()
    model = core.read_model(scopefuse.fuse(path).model.SerializeToString())
    # On some processors the default is bfloat16.
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled, Counter(op.get_type_name() for op in model.get_ops())


if __name__ == "__main__":
    _, ops = compile_model(sys.argv[1])
    print({name: ops[name] for name in ("MVN", "Gelu", "ScaledDotProductAttention")})
