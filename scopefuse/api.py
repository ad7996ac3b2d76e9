"""The functions that programs call. What a plain `fuse` does not need is imported where it is used."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scopefuse.backend.driver import LoweringDriver
from scopefuse.backend.targets import Target
from scopefuse.errors import GraphError, ModelError, ScopefuseError
from scopefuse.formats.detection import read
from scopefuse.formats.output import write_files
from scopefuse.fusion.fused_node import Fusion
from scopefuse.fusion.model import Model
from scopefuse.fusion.pipeline import Pipeline, Progress, list_scope_graphs
from scopefuse.fusion.result import FusionScopesResult
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.core import Graph
from scopefuse.graph.tensor_info import Array
from scopefuse.registry import Entry, PassOptions, Registry
from scopefuse.report.records import FusionRecord, Report, Settings
from scopefuse.scopes.tree import ScopeTree

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from scopefuse.report.explanation import Explanation
    from scopefuse.report.findings import Run
    from scopefuse.rules.schema import RuleSource
    from scopefuse.runtime.comparison import Difference
    from scopefuse.runtime.timing import Measurement
else:
    # An alias is evaluated on first use, so `inspect.signature` works and a plain `fuse` imports none of these.
    type Difference = import_module("scopefuse.runtime.comparison").Difference
    type Explanation = import_module("scopefuse.report.explanation").Explanation
    type Measurement = import_module("scopefuse.runtime.timing").Measurement

type ModelSource = str | PathLike[str] | bytes | bytearray | memoryview | Message
type Rules = Sequence[RuleSource] | RuleSource

REPORT_SUFFIXES = (".json", ".html", ".htm")


@dataclass(repr=False, eq=False)
class FusedModel:
    """A fused model and its report. It unpacks as `model, report`."""

    report: Report
    graphs: Sequence[ScopeGraph]
    """The main graph, then functions and bodies, for asking what became of a node."""
    _model: Model
    _source: ModelSource
    _reopen: Callable[[], Model]
    """Reads the original again, so that a run which nobody asks about keeps no copy of it."""
    _configuration: PassConfiguration
    _passes: Sequence[Entry]

    @cached_property
    def model(self) -> Any:
        """Bytes if bytes were given, otherwise a message. This loads the weights, which `save` never does."""
        as_bytes = isinstance(self._source, bytes | bytearray | memoryview)
        return self._model.to_bytes() if as_bytes else self._model.to_message()

    def save(self, path: str | PathLike[str]) -> None:
        self._model.save(Path(path))

    def save_report(self, path: str | PathLike[str]) -> None:
        """Write the report as JSON, which `Report.load` reads, or as a page. The suffix says which."""
        source = Path(self._source) if isinstance(self._source, str | PathLike) else None
        if (suffix := Path(path).suffix.lower()) not in REPORT_SUFFIXES:
            raise ScopefuseError(f"a report is a .json or .html file, not {path}")
        if suffix == ".json":
            text = self.report.model_dump_json(indent=1)
        else:
            from scopefuse.report.html import render_page

            text = render_page(self._describe_run(), (source and source.name) or "model")
        write_files({Path(path): [text.encode()]}, [source])

    def check(self, inputs: Mapping[str, Array] | str | PathLike[str] | None = None) -> list[Difference]:
        """Compare both models in the real runtime, on arrays by name, an .npz file or random inputs."""
        from scopefuse.runtime.comparison import compare

        return compare(self._reopen(), self._model, inputs)

    def run(self, inputs: Mapping[str, Array] | str | PathLike[str]) -> dict[str, Any]:
        """Run the fused model in the real runtime. Ops that the runtime lacks run as their NumPy references."""
        from scopefuse.runtime.comparison import run_model

        return run_model(self._model, inputs)

    def explain(self, scope: str = "", *, verbose: bool = False) -> Explanation:
        """What became of a scope, or of the scope of a node, and why. `verbose` keeps candidates that were far off."""
        from scopefuse.report.explanation import Explanation

        return Explanation.from_run(self._describe_run(), scope, verbose=verbose)

    def _describe_run(self) -> Run:
        from scopefuse.report.findings import Run

        registry, origins = self._configuration.registry, dict(self._passes)
        # Rules and stored results name the nodes of the whole model, and a pattern needs its whole scopes.
        pass_types = {type(each) for _, each in registry.passes}
        searching = [(origin, each) for origin, each in self._passes if type(each) in pass_types and not each.pattern]
        return Run(
            self.report,
            self._reopen(),
            self._model,
            self.graphs,
            Pipeline(searching, registry.ops),
            disabled_passes=[origin.name for origin, _ in registry.passes if origin not in origins],
            local_plugins={origin.plugin for origin in origins if not registry.distribution(origin.plugin)},
        )

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.report))


class PassConfiguration:
    """The plugins, rules and passes of one run."""

    def __init__(
        self,
        plugins: Iterable[object],
        enable: Collection[str],
        disable: Collection[str],
        options: PassOptions | None,
        rules: Rules,
        wrap: Sequence[str],
        outline: Sequence[str] = (),
        results: Sequence[FusionRecord | FusionScopesResult] | None = None,
    ) -> None:
        self._enable, self.disabled_names, self._options = ensure_list(enable), ensure_list(disable), options or {}
        self.registry, self._rule_set = Registry(ensure_list(plugins), self.disabled_names), None
        if rules or wrap:
            from scopefuse.rules.passes import RuleSet

            self._rule_set = RuleSet(ensure_list(rules), ensure_list(wrap), self.registry.passes)
            self._enable += self._rule_set.pass_options
            self._options = _merge_options(self._rule_set.pass_options, self._options)
        self._outliner, self._stored_results = None, None
        if outline:
            from scopefuse.rules.outlining import Outliner

            self._outliner = Outliner(ensure_list(outline))
        if results is not None:
            from scopefuse.rules.stored_results import StoredResults

            if rules or wrap or enable or options:
                raise ScopefuseError("no pass runs on stored results, so rules, wrap, enable and options do not apply")
            self._stored_results = StoredResults(results, self.registry.passes)

    def select_passes(self, target: Target) -> list[Entry]:
        if self._stored_results:
            return self._stored_results.passes
        selected = self.registry.select_passes(target, self._enable, self.disabled_names, self._options)
        return [*(self._rule_set.passes if self._rule_set else ()), *selected]

    def run_passes(
        self, model: Model, passes: Sequence[Entry], skip_scopes: Sequence[str], progress: Progress
    ) -> dict[Graph, ScopeGraph]:
        ops, guards = self.registry.ops, []
        if self._outliner:
            self._outliner.select_scopes(model, ops)
            guards.append(self._outliner.check_fusion)
        pipeline = Pipeline(passes, ops, ensure_list(skip_scopes), progress, guards, self._stored_results is not None)
        scope_graphs = pipeline.run(model)
        if self._stored_results:
            self._stored_results.report_refusals(scope_graphs.values())
        return scope_graphs

    def outline_scopes(self, model: Model, graphs: Iterable[Graph], scope_graphs: Mapping[Graph, ScopeGraph]) -> None:
        if self._outliner:
            self._outliner.run(model, graphs, scope_graphs)

    def report_mismatches(self, view: ScopeGraph) -> None:
        if self._rule_set:
            self._rule_set.report_mismatches(view)


def fuse(
    model: ModelSource,
    *,
    target: str | None = None,
    outputs: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    opset: int | None = None,
    assume: Mapping[str, str] | None = None,
    simplify: bool | None = None,
    enable: Collection[str] = (),
    disable: Collection[str] = (),
    skip_scopes: Sequence[str] = (),
    options: PassOptions | None = None,
    rules: Rules = (),
    wrap: Sequence[str] = (),
    scope_delimiter: str = "/",
    lowerings: Mapping[str, str] | None = None,
    tune: bool | Mapping[str, Any] = False,
    outline: Sequence[str] = (),
    results: Sequence[FusionRecord | FusionScopesResult] | None = None,
    plugins: Iterable[object] = (),
    progress: Progress = lambda step: None,
    destination: str | PathLike[str] | None = None,
) -> FusedModel:
    """Fuse the layers of a model: a path, bytes, a GraphDef or a ModelProto. The argument is left as it is.

    `assume` maps mask inputs to "ones" or "right-padded". The fused model raises an error on any other values.
    `simplify` folds constants and removes redundant nodes of an ONNX model. By default the target decides.
    `destination` is the path that `save` will be called with. Weights are then copied while the graph is being fused.
    `lowerings` maps names of results to the lowering to use, or to "original". `tune` chooses for the other results by
    timing them; it is True, or has those keywords of `benchmark` that say what to time on.
    `results` take the place of the passes; `apply` loads and passes them.
    """
    if tune:
        return _fuse_tuned({**locals(), "plugins": ensure_list(plugins), "tune": False}, {} if tune is True else tune)
    configuration = PassConfiguration(plugins, enable, disable, options, rules, wrap, outline, results)
    registry = configuration.registry
    settings = Settings.from_arguments(
        opset=opset,
        outputs=ensure_list(outputs),
        input_shapes=input_shapes,
        assume=assume,
        simplify=simplify,
        scope_delimiter=scope_delimiter,
        lowerings=lowerings,
        disable=configuration.disabled_names,
        outline=ensure_list(outline),
    )
    progress("reading")
    reopen = partial(open_model, model, registry, ensure_list(outputs), input_shapes, scope_delimiter)
    source = reopen()
    source.assume(assume or {})
    if destination is not None:
        source.start_copying_weights(Path(destination))
    resolved_target = registry.get_target(target or source.default_target, source.format)
    passes = configuration.select_passes(resolved_target)
    initial = {"nodes_before": source.node_count, "opset_before": source.opset}
    source.prepare(resolved_target, opset)
    scope_graphs = configuration.run_passes(source, passes, skip_scopes, progress)
    progress("lowering")
    LoweringDriver(source, resolved_target, registry.lowerings, lowerings or {}).run(scope_graphs)
    if resolved_target.simplifies if simplify is None else simplify:
        from scopefuse.cleanup.simplification import simplify_model

        simplify_model(source)
    configuration.outline_scopes(source, scope_graphs, scope_graphs)
    views = list_scope_graphs(source, scope_graphs)
    configuration.report_mismatches(views[0])
    source.finish()
    final = {"nodes_after": source.node_count, "opset_after": source.opset, "requires": source.describe_requirements()}
    report = Report.from_graphs(
        views,
        scope_graphs.values(),
        format=source.format,
        target=resolved_target.name,
        settings=settings,
        **initial,
        **final,
    )
    return FusedModel(report, views, source, model, reopen, configuration, passes)


def _fuse_tuned(arguments: dict[str, Any], workload_options: Mapping[str, Any]) -> FusedModel:
    """Call `fuse` with `arguments` for each alternative, and finally with the fastest choices."""
    from scopefuse.runtime.tuning import Choices, Tuner
    from scopefuse.runtime.workload import Workload

    fuse_again = partial(fuse, **arguments)

    def lower(choices: Choices) -> tuple[Model, list[Fusion]]:
        fused = fuse_again(lowerings=choices, destination=None, progress=lambda step: None)
        return fused._model, [fusion for graph in fused.graphs for fusion in graph.fusions]

    registry = Registry(arguments["plugins"], ensure_list(arguments["disable"]))
    original = open_model(arguments["model"], registry, ensure_list(arguments["outputs"]), arguments["input_shapes"])
    profiles = registry.get_target(arguments["target"] or original.default_target, original.format).profiles
    workload = Workload.from_options({"provider": profiles[0].provider if profiles else "", **workload_options})
    directory = arguments["destination"] and Path(arguments["destination"]).parent
    tuner = Tuner(lower, workload, directory if directory and directory.is_dir() else None, arguments["progress"])
    choices, records = tuner.run(original, arguments["lowerings"] or {})
    fused = fuse_again(lowerings=choices)
    fused.report.tuning = records
    return fused


def benchmark(
    model: ModelSource,
    *others: ModelSource,
    inputs: Mapping[str, Array] | str | PathLike[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    sizes: Mapping[str, int] | None = None,
    outputs: Sequence[str] = (),
    provider: str = "",
    threads: int = 0,
    duration: float = 2.0,
) -> list[Measurement]:
    """Time models in their runtimes, all on the same inputs, and return a measurement for each.

    `inputs` are arrays by name or an .npz file. The other inputs of `model` are generated, with `input_shapes` and with
    the `sizes` of named dimensions. Each model is timed for at least `duration` seconds.
    """
    from scopefuse.runtime.timing import measure_models
    from scopefuse.runtime.workload import Workload

    workload = Workload(inputs, input_shapes or {}, sizes or {}, provider, threads, duration)
    registry, models = Registry([], []), []
    for source in (model, *others):
        (opened := open_model(source, registry, ensure_list(outputs))).finish()
        models.append((opened, Path(source) if isinstance(source, str | PathLike) else None))
    return measure_models(models, workload)


def explain(model: ModelSource, scope: str = "", *, verbose: bool = False, **settings: Any) -> Explanation:
    """What `fuse`, with these settings, does to a scope, and why."""
    return fuse(model, **settings).explain(scope, verbose=verbose)


def scope_tree(
    model: ModelSource, *, scope_delimiter: str = "/", plugins: Iterable[object] = (), disable: Collection[str] = ()
) -> ScopeTree:
    """The scopes of a model, through its functions and bodies."""
    registry = Registry(ensure_list(plugins), ensure_list(disable))
    return ScopeTree(*open_model(model, registry, scope_delimiter=scope_delimiter).places)


def draft_rules(
    model: ModelSource,
    glob: str = "",
    *,
    rules: Rules = (),
    outputs: Sequence[str] = (),
    scope_delimiter: str = "/",
    plugins: Iterable[object] = (),
    disable: Collection[str] = (),
) -> str:
    """The text of a rule file: `rules` with their gaps filled, then rules for the scopes that `glob` matches."""
    from scopefuse.rules import drafting, schema

    loaded = [rule for _, rule in schema.load(ensure_list(rules))]
    registry = Registry(ensure_list(plugins), ensure_list(disable))
    graphs = list(open_model(model, registry, ensure_list(outputs), scope_delimiter=scope_delimiter).graphs())
    return schema.dump([*drafting.complete(loaded, graphs), *(drafting.draft(graphs, glob) if glob else ())])


def open_model(
    model: ModelSource,
    registry: Registry,
    outputs: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    scope_delimiter: str = "/",
) -> Model:
    source = read(model, registry.native_ops, outputs)
    source.set_input_shapes(input_shapes or {})
    try:
        source.set_scope_delimiter(scope_delimiter)
        source.propagate()
    except GraphError as error:
        raise ModelError(f"the graph has a cycle: {error}") from error
    return source


def ensure_list(value: object) -> list[Any]:
    """One name, file or rule may stand for a list of them."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _merge_options(*layers: PassOptions) -> PassOptions:
    merged: dict[str, dict[str, object]] = {}
    for layer in layers:
        for name, options in layer.items():
            merged.setdefault(name, {}).update(options)
    return merged
