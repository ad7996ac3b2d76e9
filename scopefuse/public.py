"""The names that `import scopefuse` offers."""

from scopefuse.api import FusedModel, benchmark, draft_rules, explain, fuse, scope_tree
from scopefuse.backend.builder import Builder
from scopefuse.backend.runtime_profile import KernelLimit, RuntimeProfile
from scopefuse.backend.support import SupportedOp
from scopefuse.backend.targets import Lowering, Target, lowering
from scopefuse.errors import GraphError, ModelError, PluginError, Refusal, ScopefuseError, require
from scopefuse.formats.onnx.builder import OnnxBuilder
from scopefuse.fusion.blocks import BlockPass
from scopefuse.fusion.formula import Formula, formula
from scopefuse.fusion.passes import ScopePass
from scopefuse.fusion.result import FusionScopesResult, InnerNode
from scopefuse.fusion.scope_graph import ScopeGraph
from scopefuse.graph.assumptions import Assumption
from scopefuse.graph.cache import CacheTable
from scopefuse.graph.core import Graph, Node, Port
from scopefuse.graph.op_schema import (
    Attributes,
    BoundOp,
    InputFactory,
    InputMutator,
    NativeOp,
    Op,
    OpCategory,
    OpMapping,
)
from scopefuse.graph.region import Region, add_reentrant_paths, find_nodes_between
from scopefuse.graph.symbolic_dims import Dim, Shape, Size, broadcast_parts, resolve_dim, unify_dims
from scopefuse.graph.symbolic_dims import divide as divide_sizes
from scopefuse.graph.tensor_info import Array, TensorInfo
from scopefuse.graph.traversal import breadth_first, path_to
from scopefuse.hookspecs import hookimpl
from scopefuse.matching.closure import RegionBuilder, add_exclusive_producers, enclose
from scopefuse.matching.predicates import (
    compute_value_key,
    find_value_consumers,
    is_data_movement,
    is_no_op,
    is_shape_reader,
)
from scopefuse.matching.region_search import (
    downstream,
    enumerate_cuts,
    find_ancestors,
    find_first_verified,
    trace_consumers,
    trace_producers,
)
from scopefuse.matching.signature import Axes, Axis, Count, Weight
from scopefuse.report.records import Report
from scopefuse.scopes.classes import ScopeClass, classify_scopes
from scopefuse.scopes.patterns import ABSENT, ScopePattern, at_least, multiple_of
from scopefuse.scopes.tree import Scope, ScopeTree
from scopefuse.semantics.axis_factorization import AxisFactor, AxisFactorization
from scopefuse.semantics.concrete_shapes import ConcreteShapes
from scopefuse.semantics.interpreter import Interpreter, is_literal
from scopefuse.verification.comparison import is_within_tolerance
from scopefuse.verification.input_generation import generate_random_values
from scopefuse.verification.trials import Trials
from scopefuse.verification.verifier import verify

__all__ = [
    "ABSENT",
    "Array",
    "Assumption",
    "Attributes",
    "Axes",
    "Axis",
    "AxisFactor",
    "AxisFactorization",
    "BlockPass",
    "BoundOp",
    "Builder",
    "CacheTable",
    "ConcreteShapes",
    "Count",
    "Dim",
    "Formula",
    "FusedModel",
    "FusionScopesResult",
    "Graph",
    "GraphError",
    "InnerNode",
    "InputFactory",
    "InputMutator",
    "Interpreter",
    "KernelLimit",
    "Lowering",
    "ModelError",
    "NativeOp",
    "Node",
    "OnnxBuilder",
    "Op",
    "OpCategory",
    "OpMapping",
    "PluginError",
    "Port",
    "Refusal",
    "Region",
    "RegionBuilder",
    "Report",
    "RuntimeProfile",
    "Scope",
    "ScopeClass",
    "ScopeGraph",
    "ScopePass",
    "ScopePattern",
    "ScopeTree",
    "ScopefuseError",
    "Shape",
    "Size",
    "SupportedOp",
    "Target",
    "TensorInfo",
    "Trials",
    "Weight",
    "add_exclusive_producers",
    "add_reentrant_paths",
    "at_least",
    "benchmark",
    "breadth_first",
    "broadcast_parts",
    "classify_scopes",
    "compute_value_key",
    "divide_sizes",
    "downstream",
    "draft_rules",
    "enclose",
    "enumerate_cuts",
    "explain",
    "find_ancestors",
    "find_first_verified",
    "find_nodes_between",
    "find_value_consumers",
    "formula",
    "fuse",
    "generate_random_values",
    "hookimpl",
    "is_data_movement",
    "is_literal",
    "is_no_op",
    "is_shape_reader",
    "is_within_tolerance",
    "lowering",
    "multiple_of",
    "path_to",
    "require",
    "resolve_dim",
    "scope_tree",
    "trace_consumers",
    "trace_producers",
    "unify_dims",
    "verify",
]
