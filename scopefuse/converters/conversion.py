"""`convert`. TensorFlow and tf2onnx are imported when it is called."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from scopefuse.api import FusedModel, PassConfiguration, Rules, ensure_list
from scopefuse.converters.frozen_graph import FrozenGraph, FrozenGraphModel, Shapes
from scopefuse.fusion.pipeline import Progress
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.registry import PassOptions
from scopefuse.report.records import FusionRecord, Report, Settings
from scopefuse.runtime.comparison import Difference
from scopefuse.runtime.sessions import import_runtime

# tf2onnx keeps its state in globals.
_ONE_AT_A_TIME = threading.RLock()


def convert(
    model: Any,
    *,
    target: str | None = None,
    opset: int | None = None,
    simplify: bool | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    input_shapes: Shapes | None = None,
    input_signature: Any = None,
    signature: str | None = None,
    tag: Sequence[str] = (),
    rename_inputs: Sequence[str] = (),
    rename_outputs: Sequence[str] = (),
    inputs_as_nchw: Sequence[str] = (),
    outputs_as_nchw: Sequence[str] = (),
    enable: Collection[str] = (),
    disable: Collection[str] = (),
    skip_scopes: Sequence[str] = (),
    options: PassOptions | None = None,
    rules: Rules = (),
    wrap: Sequence[str] = (),
    outline: Sequence[str] = (),
    results: Sequence[FusionRecord | FusionScopesResult] | None = None,
    scope_delimiter: str = "/",
    plugins: Iterable[object] = (),
    progress: Progress = lambda step: None,
) -> FusedModel:
    """Convert a TensorFlow model to ONNX with its layers intact: a path, a GraphDef, a Keras model or a function."""
    configuration = PassConfiguration(plugins, enable, disable, options, rules, wrap, outline, results)
    settings = Settings.from_arguments(
        opset=opset,
        simplify=simplify,
        inputs=ensure_list(inputs),
        outputs=ensure_list(outputs),
        input_shapes=input_shapes,
        signature=signature,
        scope_delimiter=scope_delimiter,
        tag=ensure_list(tag),
        rename_inputs=ensure_list(rename_inputs),
        rename_outputs=ensure_list(rename_outputs),
        inputs_as_nchw=ensure_list(inputs_as_nchw),
        outputs_as_nchw=ensure_list(outputs_as_nchw),
        disable=configuration.disabled_names,
        outline=ensure_list(outline),
    )
    registry = configuration.registry
    chosen = registry.get_target(target or "onnx", "onnx")
    if simplify is not None:
        chosen = replace(chosen, simplifies=simplify)
    passes = configuration.select_passes(chosen)
    progress("importing TensorFlow")
    for package in ("tensorflow", "tf2onnx", "onnxruntime"):
        import_runtime(package, "convert")
    from scopefuse.converters import freezing, interface, loading, pipeline, weights

    table, spill = registry.native_ops.get("tensorflow", {}), weights.WeightSpillFile()
    with _ONE_AT_A_TIME, pipeline.wrap_library_errors():
        progress("freezing")
        with loading.load(model, signature, settings.tag, input_signature) as loaded:
            network = interface.settle(loaded.network, settings.inputs, settings.outputs, input_shapes or {}, table)
            network = freezing.freeze(network, loaded, spill)
        network = interface.arrange(
            network, settings.rename_inputs, settings.rename_outputs, settings.inputs_as_nchw, settings.outputs_as_nchw
        )
        network = replace(network, scope_delimiter=scope_delimiter)
        job = pipeline.ConversionPipeline(configuration, chosen, opset, passes, ensure_list(skip_scopes), progress)
        converted, views = job.run(network)
    configuration.report_mismatches(views[0])
    converted.sources = [Path(model)] if isinstance(model, str | PathLike) else []
    reopen = partial(FrozenGraphModel, network, table)
    counts = {"nodes_before": job.nodes_before, "nodes_after": converted.node_count, "opset_after": converted.opset}
    requires = converted.describe_requirements()
    report = Report.from_graphs(
        views, (), format="tensorflow", target=chosen.name, requires=requires, settings=settings, **counts
    )
    return Converted(report, views, converted, model, reopen, configuration, passes, network)


@dataclass(repr=False, eq=False)
class Converted(FusedModel):
    _network: FrozenGraph

    def check(self, inputs: Any = None) -> list[Difference]:
        """Compare the frozen graph in TensorFlow with the ONNX model in onnxruntime."""
        from scopefuse.converters.checking import compare

        return compare(self._network, self._reopen(), self._model, inputs)
