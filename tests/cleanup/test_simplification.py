"""`simplify` removes what it should, keeps what it must, and changes no value."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import scopefuse
from tests.plugins.differential import create_session
from tests.zoo import TRAPS


def parse(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "vendor": 1]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def create_noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def list_ops(graph):
    return [node.op_type for node in graph.node if node.op_type != "Constant"]


def simplify(model, *feeds):
    """Return the simplified graph, after comparing it with `model` on `feeds`."""
    simplified = scopefuse.fuse(model, simplify=True).model
    onnx.checker.check_model(simplified)
    assert (simplified.graph.input, simplified.graph.output) == (model.graph.input, model.graph.output)
    sessions = [create_session(each.SerializeToString(), optimize=False) for each in (simplified, model) if feeds]
    for feed in feeds:
        for actual, expected in zip(*(session.run(None, feed) for session in sessions), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
    return simplified.graph


BATCHES = [{"x": create_noise(*shape, 6)} for shape in ((2, 3), (1, 1), (0, 3), (2, 0))]
X_TO_Y = "(float[b, t, 6] x) => (float[b2, t2, c] y)"
INTEGERS = {name: np.array(value) for name, value in {"zero": [0], "one": [1], "two": [2], "three": [3]}.items()}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("a = Identity(x) c = Cast<to = 1>(a) d = Concat<axis = 0>(c)", []),
        ("s = Shape(x) a = Expand(x, s) d = Reshape<allowzero = 1>(a, s)", []),
        ("k = Constant<value_float = 1.0>() a = Mul(k, x) d = Div(a, k)", []),
        ("k = Constant<value_float = 1.0>() d = Div(k, x)", ["Div"]),
        ("k = Constant<value_float = 0.0>() a = Neg(x) m = Mul(a, k) c = Add(m, k) d = Reciprocal(c)", None),
        ("e = Constant<value_ints = [9]>() d = Slice(x, zero, e, two)", []),
        ("m = Neg(one) e = Constant<value_ints = [-9]>() d = Slice(x, m, e, two, m)", ["Slice"]),
        ("a = Transpose<perm = [1, 2, 0]>(x) d = Transpose<perm = [2, 0, 1]>(a)", []),
        ("a = Transpose<perm = [1, 2, 0]>(x) d = Transpose<perm = [1, 0, 2]>(a)", ["Transpose"]),
        ("a = Sin(x) c = Sin(x) e = Cos(a) f = Cos(c) d = Add(e, f)", ["Sin", "Cos", "Add"]),
        ("a = Selu<alpha = 1.0>(x) c = Selu<alpha = 2.0>(x) d = Add(a, c)", None),
        ("a = Cast<to = 10>(x) d = Cast<to = 1>(a)", None),
        ("unused = Sin(x) d = Cos(x)", ["Cos"]),
    ],
)
def test_redundant_nodes_are_removed(nodes, expected):
    """`expected` is None if all nodes must stay."""
    model = parse(f"{X_TO_Y} {{ {nodes} y = Tanh(d) }}", **INTEGERS)
    assert list_ops(simplify(model, *BATCHES)) == (list_ops(model.graph) if expected is None else [*expected, "Tanh"])


@pytest.mark.parametrize(
    ("target", "is_constant"),
    [
        ("b, t, two, three", True),
        ("n, two, three, one", True),
        ("t, b, two, three", False),
        ("b, m, three, one", False),
    ],
)
def test_reshape_target_becomes_constant_only_if_it_suits_empty_inputs(target, is_constant):
    model = parse(
        f"""(float[b, t, 6] x) => (float[p, q, r, s] y) {{
            b = Shape<end = 1>(x) t = Shape<start = 1, end = 2>(x) n = Mul(b, t) m = Mul(t, two)
            target = Concat<axis = 0>({target}) y = Reshape<allowzero = 1>(x, target) }}""",
        **INTEGERS,
    )
    assert (list_ops(simplify(model, *BATCHES)) == ["Reshape"]) == is_constant


def test_size_is_read_once():
    model = parse(
        """(float[b, t, 6] x) => (int64[2] y) {
            s = Shape(x) a = Gather(s, one) e = Exp(x) r = Transpose<perm = [1, 0, 2]>(e) c = Shape<end = 1>(r)
            y = Concat<axis = 0>(a, c) }""",
        **INTEGERS,
    )
    assert list_ops(simplify(model, *BATCHES)) == ["Shape", "Gather", "Concat"]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Shape(x) c = Shape(z) y = Concat<axis = 0>(a, c)",
        "s = Shape(z) e = Expand(x, s) a = Shape(e) c = Shape(x) y = Concat<axis = 0>(a, c)",
        "e = Add(x, z) b = Shape<end = 1>(x) m = Neg(one) s = Concat<axis = 0>(b, m) r = Reshape(e, s) y = Shape(r)",
    ],
)
def test_sizes_that_share_a_name_or_broadcast_may_differ(nodes):
    model = parse(f"(float[b, 6] x, float[b, 6] z) => (int64[n] y) {{ {nodes} }}", **INTEGERS)
    model.graph.node.add(op_type="Identity", input=["inner"], output=["y"])
    model.graph.node[-2].output[0] = "inner"
    simplify(model, {"x": create_noise(1, 6), "z": create_noise(4, 6)})


def test_declared_shape_is_not_trusted():
    model = parse("(float[4] x) => (int64[2] y) <int64[1, 4] i> { i = NonZero(x) s = Shape(i) y = Neg(s) }")
    simplify(model, {"x": np.array([0, 1, 0, 1], np.float32)})


def test_reshape_that_rejects_an_empty_input_stays():
    model = parse(f"{X_TO_Y} {{ r = Reshape(x, target) y = Tanh(r) }}", target=np.array([0, 0, -1]))
    assert list_ops(simplify(model, BATCHES[0])) == ["Reshape", "Tanh"]


@pytest.mark.parametrize(
    ("nodes", "weight_shape", "expected"),
    [
        ("t = Transpose(w) e = Exp(t) y = MatMul(x, e)", (900, 6), ["MatMul"]),
        ("t = Transpose(w) y = MatMul(x, t)", (50_000, 6), ["Transpose", "MatMul"]),
        ("t = Transpose(w) a = MatMul(x, t) y = MatMul(a, w)", (900, 6), ["Transpose", "MatMul", "MatMul"]),
        ("s = Constant<value_ints = [6, 9]>() e = Expand(w, s) y = MatMul(x, e)", (6, 1), ["MatMul"]),
        ("s = Constant<value_ints = [6, 900]>() e = Expand(w, s) y = MatMul(x, e)", (6, 1), ["Expand", "MatMul"]),
    ],
)
def test_constants_are_folded_within_the_budget(nodes, weight_shape, expected):
    model = parse(f"{X_TO_Y} {{ {nodes} }}", w=create_noise(*weight_shape))
    assert list_ops(simplify(model, BATCHES[0])) == expected


@pytest.mark.parametrize("nodes", ['e = Pad<mode = "reflect">(w, pads)', "q = Cast<to = 22>(w) e = Cast<to = 1>(q)"])
def test_constant_without_an_exact_reference_stays(nodes):
    model = parse(
        f"(float[1] x) => (float[m, n] y) {{ {nodes} y = Add(x, e) }}",
        w=create_noise(20_000, 2),
        pads=np.array([0, 0, -12_000, 2]),
    )
    assert list_ops(scopefuse.fuse(model, simplify=True).model.graph) == list_ops(model.graph)


def test_overridable_quantized_random_and_unknown_nodes_stay():
    model = parse(
        """(float[2] x, float[2] w) => (float[2] y) {
            a = Neg(w) d = DequantizeLinear(q, scale) e = DequantizeLinear(q, scale) unread = vendor.Log(x)
            r = RandomUniformLike(x) s = RandomUniformLike(x) y = Sum(a, d, e, r, s) }""",
        w=create_noise(2),
        q=np.array([1, 2], np.int8),
        scale=np.float32(0.5),
    )
    assert list_ops(simplify(model)) == list_ops(model.graph)


def test_outputs_and_annotations_keep_their_names():
    model = parse(
        """(float[2] x) => (float[2] y, float[2] z, int64[1] size, float[2] copy) {
            y = Sin(x) z = Sin(x) size = Shape(x) named = Identity(x) copy = Identity(named) }""",
        scale=np.float32(0.5),
    )
    annotation = model.graph.quantization_annotation.add(tensor_name="named")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    graph = simplify(model, {"x": create_noise(2)})
    assert (graph.quantization_annotation, graph.initializer) == ([annotation], model.graph.initializer)


def test_bodies_are_simplified_and_keep_their_captures():
    model = parse(
        """(float[2] x, bool c) => (float[2] y) {
            alias = Identity(x) first = Sin(x) second = Sin(x)
            y = If(c) <
                then_branch = then () => (float[2] a) { i = Identity(alias) a = Add(i, second) },
                else_branch = else () => (float[2] e) { e = Sub(first, x) }> }"""
    )
    graph = simplify(model, *({"x": create_noise(2), "c": np.array(c)} for c in (False, True)))
    assert list_ops(graph) == ["Sin", "If"]
    assert list_ops(graph.node[-1].attribute[0].g) == ["Add"]


def test_loop_variable_is_not_taken_for_its_initial_value():
    model = parse(
        """(float[2] x) => (float[n] y) {
            y = Loop(count, "", x) <body = body (int64 i, bool c, float[2] v) => (bool d, float[m] w) {
                d = Identity(c) s = Shape(v) f = Cast<to = 1>(s) w = Concat<axis = 0>(v, f) }> }""",
        count=np.array(3),
    )
    assert "Shape" in list_ops(simplify(model).node[-1].attribute[0].g)


@pytest.mark.parametrize(
    ("options", "is_simplified"),
    [
        ({}, False),
        ({"target": "onnxruntime"}, True),
        ({"target": "onnxruntime-cuda"}, True),
        ({"target": "onnxruntime", "simplify": False}, False),
    ],
)
def test_target_sets_the_default_and_the_report_repeats_it(options, is_simplified):
    model = parse(f"{X_TO_Y} {{ a = Identity(x) y = Tanh(a) }}")
    fused, report = scopefuse.fuse(model, **options)
    assert ("Identity" not in list_ops(fused.graph)) == is_simplified
    assert scopefuse.apply(model, report).model == fused


def test_tensorflow_output_is_rejected():
    with pytest.raises(scopefuse.ScopefuseError, match="simplify applies to ONNX output"):
        scopefuse.fuse(TRAPS["tf_control_edges"]().model, simplify=True)
