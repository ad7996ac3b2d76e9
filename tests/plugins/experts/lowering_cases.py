"""Expert blocks for the differential test. Small experts become the kernel, and large ones sorted tokens."""

from dataclasses import replace
from functools import partial

from tests.plugins.differential import CUDA_TARGET, ONNX_TARGETS, LoweringCase
from tests.plugins.experts import mixtures
from tests.plugins.experts.mixtures import Mixture

TOO_SMALL = "too small to gain"
CLAMPED = Mixture(
    router=mixtures.late_softmax_router,
    activation=mixtures.clamped_swiglu,
    packing="interleaved",
    has_bias=True,
    is_output_major=False,
)
PLAIN = Mixture(router=mixtures.unnormalized_router, packing="plain", has_bias=True)


def tied_router(g, logits, k):
    return mixtures.softmax_router(g, g.Round(logits), k)


def enlarge(mixture, **changes):
    return replace(mixture, hidden_size=64, intermediate_size=80, **changes)


create_case = partial(LoweringCase, op="MoE", targets=(*ONNX_TARGETS, CUDA_TARGET), dtypes=("float32",))


def create_kernel_case(name, mixture, **options):
    return create_case(f"moe_kernel_{name}", build=mixture, refusals={"onnx": TOO_SMALL}, **options)


def create_sorted_case(name, mixture, **options):
    return create_case(f"moe_sorted_{name}", build=mixture, **options)


CASES = [
    create_kernel_case("swiglu", Mixture()),
    create_kernel_case("clamped", replace(CLAMPED, router=mixtures.softmax_router), dtypes=("float32", "float16")),
    create_kernel_case("ties", Mixture(router=tied_router, token_shape=("tokens",))),
    create_kernel_case("sigmoid", Mixture("loop", mixtures.grouped_sigmoid_router, packing="separate")),
    create_kernel_case("repeated_index", Mixture(router=mixtures.arg_max_router)),
    create_kernel_case("silu", replace(PLAIN, activation=mixtures.silu, k=1)),
    create_kernel_case("gelu", replace(PLAIN, activation=mixtures.tanh_gelu), targets=ONNX_TARGETS),
    create_sorted_case("swiglu", enlarge(Mixture()), dtypes=("float32", "float64")),
    create_sorted_case("clamped", enlarge(CLAMPED), dtypes=("float32", "float16")),
    create_sorted_case("dense", replace(CLAMPED, form="dense", hidden_size=128, intermediate_size=512, expert_count=4)),
    create_sorted_case("separate", enlarge(Mixture("loop", packing="separate"), token_shape=("tokens",))),
    create_sorted_case("relu", enlarge(PLAIN, router=mixtures.signed_router, activation=lambda g, x: g.Relu(x))),
]
