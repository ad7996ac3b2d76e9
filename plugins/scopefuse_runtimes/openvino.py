"""What OpenVINO 2026.5 can run."""

from scopefuse import KernelLimit, RuntimeProfile

CPU = RuntimeProfile(
    "OpenVINO",
    limits=[
        KernelLimit(op, 1, f"has no importer for {op}")
        for op in ("CausalConvWithState", "LinearAttention", "TensorScatter")
    ],
)
