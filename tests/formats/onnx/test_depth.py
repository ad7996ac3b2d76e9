"""Layers in local functions, branches and loops."""

import numpy as np
import onnx
import pytest
from onnx import parser

import scopefuse
from scopefuse.errors import ModelError
from scopefuse.formats.detection import read
from tests.zoo import run
from tests.zoo.data import noise

HEADER = '<ir_version: 10, opset_import: ["": 17, "local": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]>'


def normalise(x="x", y="y", axis=-1, epsilon="value_float = 1e-5"):
    return f"""
        eps = Constant<{epsilon}>()
        mean = ReduceMean<axes = [{axis}]>({x})
        centred = Sub({x}, mean)
        square = Mul(centred, centred)
        variance = ReduceMean<axes = [{axis}]>(square)
        padded = Add(variance, eps)
        root = Sqrt(padded)
        {y} = Div(centred, root)
    """


NORM = f"{FUNCTION} Norm (x) => (y) {{ {normalise()} }}"


def parse(*parts):
    model = parser.parse_model(HEADER + "\n".join(parts))
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    return model


def fused_alike(model, **settings):
    """Fuse, compare the results in onnxruntime, and return the report."""
    fused, report = scopefuse.fuse(model, **settings)
    onnx.checker.check_model(fused)
    outputs = [info.name for info in model.graph.output]
    for size in (2, 5):
        shapes = {i.name: [dim.dim_value or size for dim in i.type.tensor_type.shape.dim] for i in model.graph.input}
        feed = {name: noise(name, shape, 0.05) for name, shape in shapes.items()}
        for want, got in zip(run(model, feed, outputs), run(fused, feed, outputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)
    return report


def shapes_of(model):
    opened = read(model, {})
    opened.propagate()
    return {port.name: repr(port.facts) for graph in opened.graphs() for node in graph for port in node.outputs}


TWICE = "main (float[B, 8] x) => (float[B, 8] b) { a = local.Norm(x) \n b = local.Norm(a) }"


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "function"])
def test_a_function_is_fused_once_and_reported_under_each_caller(target):
    report = fused_alike(parse(TWICE, NORM), target=target)
    assert [(each.result.op, each.scope) for each in report.fusions] == [("LayerNorm", f"{n}/Norm") for n in "ab"]


def test_the_tree_continues_through_calls():
    tree = scopefuse.scope_tree(parse(TWICE, NORM))
    assert [tree[path].op_counts["Sqrt"] for path in ("a/Norm", "b/Norm", "")] == [1, 1, 2]


@pytest.mark.parametrize("scope", ["a", "b"])
def test_skipping_one_caller_skips_the_function(scope):
    assert not fused_alike(parse(TWICE, NORM), skip_scopes=[scope]).fusions


def test_each_caller_gets_its_own_shapes_back():
    main = """main (float[B, 8] p, float[3, S] q) => (float[B, 8] a, float[3, S] b) {
        c = local.Norm(p) \n d = local.Norm(q) \n a = Neg(c) \n b = Neg(d) }"""
    shapes = shapes_of(parse(main, NORM))
    assert (shapes["c"], shapes["d"], shapes["x"]) == ("float32[B, 8]", "float32[3, S]", "float32[?, ?]")
    fused_alike(parse(main, NORM))


def test_callers_of_different_rank_do_not_lend_each_other_their_axes():
    main = """main (float[B, 8] p, float[B, 4, 8] q) => (float[B, 8] a, float[B, 4, 8] b) {
        a = local.Norm(p) \n b = local.Norm(q) }"""
    fused_alike(parse(main, f"{FUNCTION} Norm (x) => (y) {{ {normalise(axis=1)} }}"))


@pytest.mark.parametrize(("second", "layers"), [("0.001", 2), ("0.5", 0)])
def test_an_attribute_is_a_constant_only_if_all_callers_agree(second, layers):
    main = f"""main (float[B, 8] x) => (float[B, 8] b) {{
        a = local.Outer<e = 0.001>(x) \n b = local.Outer<e = {second}>(a) }}"""
    outer = f"{FUNCTION} Outer <e> (x) => (y) {{ y = local.Norm<epsilon: float = @e>(x) }}"
    norm = f"{FUNCTION} Norm <epsilon> (x) => (y) {{ {normalise(epsilon='value_float: float = @epsilon')} }}"
    model = parse(main, outer, norm)
    report = fused_alike(model)
    assert [each.attrs["epsilon"] for each in report.results if each.attrs["epsilon"]] == pytest.approx([1e-3] * layers)
    assert scopefuse.fuse(model).model.functions[0] == model.functions[0]


@pytest.mark.parametrize("second", ["1e-5", "0.5"])
def test_a_constant_argument_is_never_taken_from_one_caller_alone(second):
    main = f"""main (float[B, 8] x) => (float[B, 8] b) {{
        e = Constant<value_float = 1e-5>() \n f = Constant<value_float = {second}>()
        a = local.Norm(x, e) \n b = local.Norm(a, f) }}"""
    body = normalise().replace("eps = Constant<value_float = 1e-5>()", "")
    report = fused_alike(parse(main, f"{FUNCTION} Norm (x, eps) => (y) {{ {body} }}"))
    assert report.counts["LayerNorm"] == (2 if second == "1e-5" else 0)


def loop(step):
    return parse(f"""main (float[B, 8] h) => (float[?, 8] last) {{
        n = Constant<value = int64 {{3}}>()
        final, all = Loop(n, "", h) <body = step (int64 i, bool go, float[] x) => (bool on, float[] z, float[] y) {{
            on = Identity(go) \n {normalise()} \n z = {step}
        }}>
        last = Neg(final) }}""")


def test_shapes_flow_round_a_loop():
    shapes = shapes_of(loop("Tanh(y)"))
    assert (shapes["x"], shapes["final"], shapes["all"]) == ("float32[B, 8]", "float32[B, 8]", "float32[3, B, 8]")
    assert fused_alike(loop("Tanh(y)")).counts == {"LayerNorm": 1}


def test_a_loop_variable_that_grows_keeps_only_its_steady_sizes():
    shapes = shapes_of(loop("Concat<axis = 0>(y, h)"))
    assert shapes["x"] == shapes["final"] == "float32[varying, 8]"


def test_a_scan_body_sees_one_slice():
    model = parse(f"""main (float[B, 8] h, float[B, T, 8] xs) => (float[B, T, 8] out) {{
        final, ys = Scan(h, xs) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-2],
            body = step (float[] s, float[] row) => (float[] z, float[] y) {{
                x = Add(s, row) \n {normalise()} \n z = Tanh(y) }}>
        out = Neg(ys) }}""")
    shapes = shapes_of(model)
    assert (shapes["row"], shapes["ys"]) == ("float32[B, 8]", "float32[B, T, 8]")
    assert fused_alike(model).counts == {"LayerNorm": 1}


def test_a_call_inside_a_branch():
    main = """main (float[B, 8] x) => (float[B, 8] y) {
        total = ReduceSum<keepdims = 0>(x) \n zero = Constant<value_float = 0.0>() \n up = Greater(total, zero)
        y = If(up) <then_branch = t () => (float[] a) { a = local.Norm(x) },
                    else_branch = e () => (float[] b) { b = Neg(x) }> }"""
    assert fused_alike(parse(main, NORM)).counts == {"LayerNorm": 1}


def chain(depth, calls=1, last="Neg"):
    def function(level):
        callee = f"local.F{level + 1}" if level + 1 < depth else last
        lines = [f"v{n + 1} = {callee}(v{n})" for n in range(calls)]
        return f"{FUNCTION} F{level} (v0) => (v{calls}) {{ {' '.join(lines)} }}"

    return parse("main (float[B, 8] x) => (float[B, 8] y) { y = local.F0(x) }", *map(function, range(depth)))


def test_calls_may_nest_up_to_the_limit():
    assert scopefuse.fuse(chain(100)).report.nodes_after == 101


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: chain(101), "nest more than 100 deep"),
        (lambda: chain(3000), "nest more than 100 deep"),
        (lambda: chain(3, last="local.F0"), "calls itself"),
        (lambda: chain(60, calls=2), "call contexts"),
    ],
)
def test_calls_without_end_are_refused(model, reason):
    with pytest.raises(ModelError, match=reason):
        scopefuse.fuse(model())


def nested_loops(depth):
    model = parse("main (float[B, 8] x0) => (float[?, 8] y0) { n = Constant<value = int64 {2}>() }")
    graph = model.graph
    for level in range(depth):
        x, y = f"x{level + 1}", f"y{level + 1}"
        text = f"b (int64 i{x}, bool c{x}, float[] {x}) => (bool c{x}, float[] z{x}) {{ }}"
        body = parser.parse_graph(text)
        graph.node.insert(level == 0, onnx.helper.make_node("Loop", ["n", "", f"x{level}"], [f"y{level}"], body=body))
        graph = graph.node[level == 0].attribute[0].g
        graph.node.append(onnx.helper.make_node("Concat", [y if level + 1 < depth else x, x], [f"z{x}"], axis=0))
    return model


def test_nested_loops_do_not_multiply_their_passes():
    assert shapes_of(nested_loops(28))["x28"] == "float32[varying, 8]"


def test_bodies_nested_too_deeply_are_refused():
    with pytest.raises(ModelError, match="nest"):
        scopefuse.fuse(nested_loops(40))


def test_a_node_that_takes_an_attribute_from_the_caller_is_not_wrapped():
    main = "main (float[B, 8] x) => (float[B, 8] b) { a = local.F<e = 0.1>(x) \n b = local.F<e = 0.5>(a) }"
    model = parse(main, f"{FUNCTION} F <e> (x) => (y) {{ z = Neg(x) \n y = LeakyRelu<alpha: float = @e>(z) }}")
    for node in model.functions[0].node:
        node.name = f"act/{node.op_type}"
    report = fused_alike(model, wrap=["*/act"])
    assert {fusion.became for fusion in report.fusions} == {"inline"}
    assert "takes an attribute" in report.fusions[0].note


def test_a_loop_with_two_bodies_is_passed_through():
    model = loop("Tanh(y)")
    attributes = model.graph.node[1].attribute
    attributes.append(attributes[0])
    attributes[1].name = "other"
    assert len(scopefuse.fuse(model).model.graph.node[1].attribute) == 2
