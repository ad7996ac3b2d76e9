"""Write the models, reports and rule files of a release. The fixtures of a release are never regenerated.

Run it from the root of that release's checkout, with that release installed:

    PYTHONPATH=. python write_fixtures.py OUTPUT_DIRECTORY
"""

import contextlib
import sys
from pathlib import Path

import numpy as np

import scopefuse
from scopefuse import FusionScopesResult, Refusal, Region, ScopePass, ScopePattern
from scopefuse.testing import build, name_scope
from tests.zoo import TRAPS, recurrent

RNG = np.random.default_rng(0)


class Cube(ScopePass):
    """Sets the fields of a result that no shipped pass sets."""

    def run(self, graph):
        for power in graph.find("pow"):
            base, exponent = power.operands
            if exponent.facts.fill == 3:
                formats = {"input_formats": {0: "NHWC"}, "output_formats": {0: "NHWC"}}
                region = Region([power], [base], power.outputs)
                result = FusionScopesResult.of(region, "Cube", {"limit": np.inf}, description="x ** 3", **formats)
                result.add_inner_node("one", "constant", attrs={"value": 1.0})
                result.add_inner_node("scaled", "mul", "one", 0, **formats)
                result.add_inner_node("square", "mul", "scaled:0", 0)
                result.add_inner_node("cube", "mul", "square", 0, outputs=[0])
                yield result


class Block(ScopePass):
    """Names its members by scope, and has no definition."""

    pattern = ScopePattern(name="block")

    def fuse(self, scope):
        region = Region(scope.all_nodes, scope.inputs, scope.outputs)
        return FusionScopesResult.of(region, "Block", scopes=[scope.path])


class RejectAll(ScopePass):
    """Records a refusal in every graph, subgraphs included."""

    def run(self, graph):
        with graph.attempt(graph.tree.root):
            raise Refusal("the graph has no candidate")
        return ()


def compute_layers(x, mask):
    with name_scope("norm"):
        centered = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
        x = centered / deviation * RNG.normal(1, 0.2, 8) + RNG.normal(0, 0.2, 8)
    with name_scope("attention"):
        q, k, v = ((x @ RNG.normal(0, 0.4, (8, 8))).reshape(2, 5, 2, 4).transpose(0, 2, 1, 3) for _ in range(3))
        scores = q @ k.transpose(0, 1, 3, 2) * 0.5 + mask.reshape(2, 1, 1, 5)
        x = (scores.native("Softmax") @ v).transpose(0, 2, 1, 3).reshape(2, 5, 8)
    with name_scope("gelu"):
        x = 0.5 * x * (1 + (x / np.sqrt(2)).erf())
    with name_scope("silu"):
        x = x * x.sigmoid()
    with name_scope("almost_silu"):
        x = x * (1.01 * x).sigmoid()
    for name in ("block_1", "block_2"):
        with name_scope(name):
            x = np.cos(np.sin(x) + x)
    with name_scope("head"):
        return np.tanh(abs(x)) ** 3


def write_rules(model_path):
    """Draft `scope` entries, and complete a file that has an entry of each `match_kind`."""
    points = {"start_points": ["head/abs"], "end_points": ["head/tanh"]}
    entries = [
        {"id": "Gate", "match_kind": "scope", "instances": ["almost_silu/"], "custom_attributes": {"tile": 32}},
        {"id": "checked", "op": "Silu", "match_kind": "scope", "instances": ["silu/"], "comment": "a defined type"},
        {"id": "Head", "match_kind": "points", "instances": points, "include_inputs_to_sub_graph": True},
        {"id": "skip_layer_norm", "match_kind": "general"},
        {"id": "UnknownPass", "match_kind": "general", "custom_attributes": {"size": 1}},
    ]
    rules_path = Path(f"rules/{model_path.stem}.json")
    rules_path.write_text(scopefuse.draft_rules(model_path, "block_*", rules=entries) + "\n")
    return rules_path


def main():
    models = {
        "layers_onnx.onnx": build(compute_layers, "onnx", x=(2, 5, 8), mask=(2, 5)),
        "layers_tensorflow.pb": build(compute_layers, "tensorflow", x=(2, 5, 8), mask=(2, 5)),
        "branches.onnx": TRAPS["onnx_if_duplicate_names"]().model,
        "recurrent.pb": recurrent.LAYERS["tf1_lengths_peepholes_from_states"]().model,
    }
    for directory in ("models", "function", "custom", "reports", "rules"):
        Path(directory).mkdir(exist_ok=True)
    for name, model in models.items():
        (path := Path("models", name)).write_bytes(model.SerializeToString())
        for target in ("function", "custom"):
            scopefuse.fuse(path, target=target).save(Path(target, name))
        settings = {"opset": 18} if path.suffix == ".onnx" else {}
        plugins = [Cube(), Block(), RejectAll()]
        scopefuse.fuse(path, plugins=plugins, **settings).save_report(f"reports/{path.stem}.json")
        if name.startswith("layers"):
            scopefuse.fuse(path, rules=write_rules(path), wrap="missing").save_report(f"reports/{path.stem}_rules.json")


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]):
        main()
