"""Loading plugins, and selecting among what they offer."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.metadata import entry_points
from itertools import count
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

import pluggy

from scopefuse import hookspecs
from scopefuse.backend.targets import TARGETS, Lowering, Target, resolve_inheritance
from scopefuse.errors import PluginError, ScopefuseError
from scopefuse.formats.op_mapping import wrap_mapping_errors
from scopefuse.fusion.fused_node import PassId
from scopefuse.fusion.passes import ScopePass
from scopefuse.graph.op_schema import Op, OpMapping
from scopefuse.semantics.op_registry import NEUTRAL_OPS

type Entry = tuple[PassId, ScopePass]
type PassOptions = Mapping[str, Mapping[str, object]]
"""The options of each pass, by its name."""


class Registry:
    """The installed plugins, by name, after those in `plugins`: files, modules, objects or single passes.

    An installed plugin whose name is in `disabled` is not even imported.
    """

    def __init__(self, plugins: Iterable[object] = (), disabled: Collection[str] = ()) -> None:
        self._manager = pluggy.PluginManager("scopefuse")
        self._manager.add_hookspecs(hookspecs)
        self._names: list[str] = []
        self._disabled = disabled
        self._entry_points = {point.name: point for point in entry_points(group="scopefuse")}
        for plugin in plugins:
            self._add_plugin(plugin)
        # One at a time: pluggy's own loader neither sorts nor says which entry point failed.
        for name in sorted(self._entry_points.keys() - disabled):
            self._register(name, self._entry_points[name].load, f"; to go on without it, use --disable {name}")
        passes = [(PassId(each.name, plugin), each) for plugin, each in self._collect("passes", ScopePass)]
        displaced_types = _find_displaced_types(passes)
        self.passes = _resolve_overrides(_remove_displaced(passes, displaced_types))
        self.lowerings = [
            dataclasses.replace(lowering, plugin=plugin)
            for plugin, lowering in self._collect("lowerings", Lowering)
            # These expect the signature of the displaced type.
            if lowering.op not in displaced_types
            or self.distribution(plugin) != self.distribution(displaced_types[lowering.op])
        ]
        targets = (*TARGETS, *(target for _, target in self._collect("targets", Target)))
        self.targets = {target.name: target for target in targets}

    def _add_plugin(self, plugin: object) -> None:
        if isinstance(plugin, str | PathLike):
            path = Path(plugin)
            self._register(path.stem, lambda: _import_file(path))
        elif isinstance(plugin, ScopePass):
            module = ModuleType(plugin.name)
            vars(module)["scopefuse_passes"] = hookspecs.hookimpl(lambda: [plugin])
            self._add_plugin(module)
        else:
            self._register(getattr(plugin, "__name__", type(plugin).__name__), lambda: plugin)

    def _register(self, name: str, load: Callable[[], object], hint: str = "") -> None:
        try:
            if not self._manager.is_registered(plugin := load()):
                # Files in two directories may have one name.
                candidates = (f"{name}_{number}" if number > 1 else name for number in count(1))
                self._names.append(next(each for each in candidates if each not in self._names))
                self._manager.register(plugin, self._names[-1])
                self._manager.check_pending()
        except Exception as error:
            raise PluginError(f"plugin {name} failed to load: {type(error).__name__}: {error}{hint}") from error

    def _call_hook(self, hook: str) -> Iterator[tuple[str, Any]]:
        """Yield each plugin's name with its result, which calling the hook through pluggy would not tell apart."""

        def get_order(implementation: pluggy.HookImpl) -> tuple[int, int]:
            return implementation.trylast - implementation.tryfirst, self._names.index(implementation.plugin_name)

        for implementation in sorted(getattr(self._manager.hook, f"scopefuse_{hook}").get_hookimpls(), key=get_order):
            plugin = implementation.plugin_name
            if implementation.wrapper or implementation.hookwrapper:
                raise PluginError(f"plugin {plugin}: scopefuse_{hook} cannot be a hook wrapper")
            # A disabled pass keeps its name and its definitions, which other passes may build on.
            if plugin not in self._disabled or hook == "passes":
                try:
                    result = implementation.function() or ()
                    result = result if isinstance(result, Mapping) else list(result)
                except Exception as error:
                    raise PluginError(f"plugin {plugin} failed in scopefuse_{hook}: {error}") from error
                yield plugin, result

    def _collect[T](self, hook: str, cls: type[T]) -> list[tuple[str, T]]:
        items = [(plugin, item) for plugin, result in self._call_hook(hook) for item in result]
        for plugin, item in items:
            if not isinstance(item, cls):
                raise PluginError(f"plugin {plugin} offers {item!r}, which is not an instance of {cls.__name__}")
        return items

    def distribution(self, plugin: str) -> str:
        package = self._entry_points[plugin].dist if plugin in self._entry_points else None
        return f"{package.name} {package.version}" if package else ""

    @property
    def native_ops(self) -> dict[str, dict[str, OpMapping]]:
        tables: dict[str, dict[str, OpMapping]] = {}
        for plugin, result in reversed(list(self._call_hook("native_ops"))):
            for format_name, table in dict(result).items():
                tables.setdefault(format_name, {}).update(wrap_mapping_errors(table, plugin, self.distribution))
        return tables

    @property
    def ops(self) -> dict[str, Op]:
        """Every op with a definition. A type's lowerings rely on its definition, so there can be only one.

        An overridable type is left out: only a pass that has it among its `ops` means that type by its name.
        """
        ops = dict(NEUTRAL_OPS)
        for pass_id, scope_pass in self.passes:
            for op in () if scope_pass.overridable else scope_pass.ops:
                if ops.setdefault(op.name, op) is not op:
                    raise PluginError(f"pass {pass_id.name} of plugin {pass_id.plugin} defines {op.name} a second time")
        return ops

    def get_target(self, name: str, format_name: str) -> Target:
        supported = [target.name for target in self.targets.values() if format_name in target.formats]
        if name not in supported:
            raise ScopefuseError(f"the targets for a {format_name} model are {', '.join(supported)}, not {name}")
        return resolve_inheritance(self.targets[name], self.targets)

    def select_passes(
        self, target: Target, enable: Collection[str], disable: Collection[str], options: PassOptions
    ) -> list[Entry]:
        """Return the passes to run, configured. `enable` and `disable` take the names of passes or of whole plugins."""
        names, plugins = {pass_id.name for pass_id, _ in self.passes}, {*self._names, *self._entry_points}
        if unknown := sorted({*enable, *disable} - names - plugins | options.keys() - names):
            raise ScopefuseError(f"there is no pass named {unknown[0]}; `scopefuse passes` lists them")
        lineage = [self.targets[name] for name in target.inherits if name in self.targets]
        requested = {*enable, *(name for ancestor in (target, *lineage) for name in ancestor.enables)}
        return [
            (pass_id, _apply_options(scope_pass, options.get(pass_id.name, {})))
            for pass_id, scope_pass in self.passes
            if (scope_pass.enabled or not requested.isdisjoint((pass_id.name, pass_id.plugin)))
            and pass_id.name not in disable
            and pass_id.plugin not in disable
            and (scope_pass.targets is None or not {target.name, *target.inherits}.isdisjoint(scope_pass.targets))
        ]


def _find_displaced_types(entries: list[Entry]) -> dict[str, str]:
    """Return the plugin of each overridable type whose name another pass defines differently."""
    firm = {op.name: op for _, scope_pass in entries if not scope_pass.overridable for op in scope_pass.ops}
    overridable = ((pass_id, op) for pass_id, scope_pass in entries if scope_pass.overridable for op in scope_pass.ops)
    return {op.name: pass_id.plugin for pass_id, op in overridable if firm.get(op.name, op) is not op}


def _remove_displaced(entries: list[Entry], displaced_types: Collection[str]) -> list[Entry]:
    firm_names = {pass_id.name for pass_id, scope_pass in entries if not scope_pass.overridable}

    def is_displaced(scope_pass: ScopePass) -> bool:
        return scope_pass.name in firm_names or any(op.name in displaced_types for op in scope_pass.ops)

    return [entry for entry in entries if not (entry[1].overridable and is_displaced(entry[1]))]


def _resolve_overrides(entries: list[Entry]) -> list[Entry]:
    """Return one pass per name, sorted by stage."""
    chosen: dict[str, Entry] = {}
    for pass_id, scope_pass in sorted(entries, key=lambda entry: entry[1].overrides):
        if pass_id.name in chosen and (not scope_pass.overrides or chosen[pass_id.name][1].overrides):
            owners = f"plugins {chosen[pass_id.name][0].plugin} and {pass_id.plugin}"
            raise PluginError(f"{owners} both have a pass {pass_id.name}; rename one, or set `overrides` on just one")
        chosen[pass_id.name] = pass_id, scope_pass
    return sorted(chosen.values(), key=lambda entry: entry[1].stage)


def get_options(scope_pass: ScopePass) -> dict[str, object]:
    return {name: getattr(scope_pass, name) for name in getattr(scope_pass, "__dataclass_fields__", ())}


def _apply_options(scope_pass: ScopePass, options: Mapping[str, object]) -> ScopePass:
    for name, value in options.items():
        from pydantic import TypeAdapter, ValidationError

        if name not in (declared := get_options(scope_pass)):
            raise ScopefuseError(f"pass {scope_pass.name} has no option {name}; it has {', '.join(declared) or 'none'}")
        try:
            validated = TypeAdapter(get_type_hints(type(scope_pass))[name]).validate_python(value)
        except ValidationError as error:
            raise ScopefuseError(f"option {scope_pass.name}.{name}: {error.errors()[0]['msg']}") from error
        scope_pass = dataclasses.replace(scope_pass, **{name: validated})  # type: ignore[type-var]
    return scope_pass


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_scopefuse_plugin_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
