"""From a frozen network to a valid ONNX model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from traceback import walk_tb

from scopefuse.api import PassConfiguration
from scopefuse.backend.targets import Target
from scopefuse.cleanup.constant_folding import fold_constants
from scopefuse.cleanup.simplification import simplify_model
from scopefuse.cleanup.transpose_elimination import cancel_transposes
from scopefuse.converters import adapter
from scopefuse.converters.cleanup import fold_batch_norms
from scopefuse.converters.frozen_graph import FrozenGraph, node_name
from scopefuse.converters.hazards import mark_unguarded_nodes
from scopefuse.converters.interface import TO_NCHW
from scopefuse.converters.lowering import ConvertedGraphDriver, create_placeholder_table
from scopefuse.converters.onnx_model import ConvertedModel
from scopefuse.converters.placeholders import PlaceholderDriver, PlaceholderModel
from scopefuse.converters.weights import externalize_weights
from scopefuse.errors import ModelError, Refusal, ScopefuseError, truncate_message
from scopefuse.formats.onnx.signatures import NEWEST_KNOWN_OPSET
from scopefuse.fusion.model import with_bodies
from scopefuse.fusion.pipeline import Progress, list_scope_graphs
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.registry import Entry, Registry

_OLDEST_OPSET = 9


@dataclass
class ConversionPipeline:
    configuration: PassConfiguration
    target: Target
    opset: int | None
    passes: Sequence[Entry]
    skipped_scopes: Sequence[str]
    progress: Progress
    nodes_before: int = 0

    def __post_init__(self) -> None:
        if self.opset is not None and not _OLDEST_OPSET <= self.opset <= NEWEST_KNOWN_OPSET:
            raise ScopefuseError(f"the opset must be from {_OLDEST_OPSET} to {NEWEST_KNOWN_OPSET}, not {self.opset}")

    @property
    def registry(self) -> Registry:
        return self.configuration.registry

    def run(self, network: FrozenGraph) -> tuple[ConvertedModel, list[ScopeGraph]]:
        """The flow of `fuse`, with tf2onnx translating the unfused nodes before the lowering step."""
        source = PlaceholderModel(network, self.registry.native_ops.get("tensorflow", {}))
        self.nodes_before = source.node_count
        scope_graphs = self.configuration.run_passes(source, self.passes, self.skipped_scopes, self.progress)
        observed = mark_unguarded_nodes(source)
        PlaceholderDriver(source, self.target, self.registry.lowerings).run(scope_graphs)
        self.progress("converting")
        network = source.fused()
        opset = adapter.opset_for(network, self.opset)
        model = self._translate(source, network, opset)
        self.progress("lowering")
        model.prepare(replace(self.target, raises_opset=True), self.opset)
        convert_body = partial(adapter.to_onnx, opset=opset, layers=source.placeholders)
        driver = ConvertedGraphDriver(model, self.target, self.registry.lowerings, source.placeholders, convert_body)
        driver.lower_placeholders(observed)
        fold_constants(model.builder(model.main))
        for graph in with_bodies([model.main]):
            cancel_transposes(graph)
        fold_batch_norms(model)
        if self.target.simplifies:
            simplify_model(model)
        self.configuration.outline_scopes(model, with_bodies([model.main]), scope_graphs)
        model.finish()
        self.progress("validating")
        views = list_scope_graphs(source, scope_graphs)
        has_custom_nodes = any(fusion.became == "custom" for view in views for fusion in view.fusions)
        validation = self.target.validation
        model.validate(standard="checker" in validation, runnable="session" in validation and not has_custom_nodes)
        return model, views

    def _translate(self, source: PlaceholderModel, network: FrozenGraph, opset: int) -> ConvertedModel:
        weights = externalize_weights(network.graph_def, network.payloads)
        message = adapter.to_onnx(network, opset, source.placeholders, weights)
        table = {**self.registry.native_ops.get("onnx", {}), **create_placeholder_table(source.placeholders)}
        model = ConvertedModel(message, table, weights)
        for name, tensor in network.inputs.items():
            if sizes := network.shapes.get(tensor):
                model.set_input_shapes({name: [sizes[axis] for axis in TO_NCHW] if name in network.nchw else sizes})
        for node in model.main.inputs:
            if node.output.name not in network.nchw:
                node.output.facts = source.main[node_name(network.inputs[node.output.name])].output.facts
        model.propagate()
        fold_constants(model.builder(model.main))
        return model


@contextmanager
def wrap_library_errors() -> Iterator[None]:
    """TensorFlow and tf2onnx raise all kinds of exception over a model that they do not take."""
    try:
        yield
    except ScopefuseError:
        raise
    except Refusal as refusal:
        raise ModelError(f"cannot convert {refusal.at.name if refusal.at else 'the model'}: {refusal}") from refusal
    except Exception as error:
        packages = {frame.f_globals["__name__"].partition(".")[0] for frame, _ in walk_tb(error.__traceback__)}
        if not (culprit := next((name for name in ("tf2onnx", "tensorflow") if name in packages), None)):
            raise
        raise ModelError(f"{culprit} failed: {type(error).__name__}: {truncate_message(error)}") from error
