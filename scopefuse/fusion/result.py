"""What a pass returns: plain data that survives JSON."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator
from pydantic_core import to_jsonable_python

from scopefuse.graph.core import Node, Port
from scopefuse.graph.op_schema import Attributes
from scopefuse.graph.region import Region

Name = Annotated[str, Field(min_length=1)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants", defer_build=True)


class _WithAttributes(Record):
    op: Name
    attrs: dict[str, Any] = {}
    input_formats: dict[int, str] = {}
    """Layouts such as NHWC, by port. They describe the tensors; nothing is transposed."""
    output_formats: dict[int, str] = {}

    @field_validator("attrs")
    @classmethod
    def _normalize_attrs(cls, attrs: Attributes) -> Attributes:
        return _to_json(attrs)


def _to_json(attrs: Attributes) -> Attributes:
    return dict(to_jsonable_python(attrs, fallback=_from_numpy, inf_nan_mode="constants"))


def _from_numpy(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise ValueError(f"{value!r} cannot be an attribute")
    return value.tolist()


def _is_within(path: str, scope: str) -> bool:
    names, prefix = ([name for name in text.split("/") if name] for text in (path, scope))
    return names[: len(prefix)] == prefix


class InnerNode(_WithAttributes):
    """One node of a replacement graph. Its op is a neutral op, a fused type, or one that only a back end knows."""

    name: Name
    inputs: list[NonNegativeInt | str | None] = []
    """A number is an input of the result; `"name"` or `"name:1"` is an output of another inner node."""
    outputs: list[NonNegativeInt | None] = [None]
    """For each of the node's outputs, which output of the result it is, if any."""


class FusionScopesResult(_WithAttributes):
    """Members to replace, and how their ports become those of the fused op.

    In an index map the key names a member, by its full name or its last components. The position in the list is the
    member's port and the value is the fused op's port, or None for one that is not exposed.
    """

    version: Literal[1] = 1
    name: str = ""
    description: str = ""
    scopes: list[str] = []
    nodes: list[str] = []
    """Members outside `scopes`."""
    inputs: dict[str, list[NonNegativeInt | list[NonNegativeInt] | None]] = {}
    """A list in place of a port says that one tensor fills several."""
    outputs: dict[str, list[NonNegativeInt | None]] = {}
    inner_nodes: list[InnerNode] = []
    """If there are any, they replace the members, and `op` only names the whole."""

    @classmethod
    def of(cls, region: Region, op: str, attrs: Mapping[str, Any] | None = None, **fields: Any) -> FusionScopesResult:
        """The result for a region, with its index maps derived."""
        # What is derived here is valid, and building pydantic's validator takes longer than fusing a small model.
        create = cls if fields or not (op and isinstance(op, str)) else cls.model_construct
        return create(op=op, attrs=_to_json(dict(attrs or {})), **describe_region(region), **fields)

    def contains_scope(self, path: str) -> bool:
        """Return whether the scope `path` is one of `scopes`, or is inside one."""
        return any(_is_within(path, scope) for scope in self.scopes)

    def contains_node(self, node: Node | str) -> bool:
        """Return whether `node` is one of `nodes`, or is inside one of `scopes` that contains none of those.

        Pass a `Node` where its scopes are not the slash-delimited prefixes of its name.
        """
        name, path = (node, node.rpartition("/")[0]) if isinstance(node, str) else (node.name, "/".join(node.scope))
        defining = (scope for scope in self.scopes if _is_within(path, scope))
        return name in self.nodes or any(not any(_is_within(n, scope) for n in self.nodes) for scope in defining)

    def get_input_indices(self, node: Node | str, index: int = 0) -> list[int]:
        """Return the inputs of the fused op that took over input `index` of a member: none if it is not exposed."""
        entries = self._get_port_map(self.inputs, node)[index : index + 1]
        return [i for entry in entries if entry is not None for i in (entry if isinstance(entry, list) else [entry])]

    def get_output_index(self, node: Node | str, index: int = 0) -> int | None:
        """Return the output of the fused op that replaces output `index` of a member, or None if none does."""
        return next(iter(self._get_port_map(self.outputs, node)[index : index + 1]), None)

    def is_internal(self, node: Node | str) -> bool:
        """Return whether `node` is a member none of whose ports is a port of the fused op."""
        entries = [*self._get_port_map(self.inputs, node), *self._get_port_map(self.outputs, node)]
        return self.contains_node(node) and all(entry is None for entry in entries)

    def _get_port_map[T](self, maps: Mapping[str, list[T]], node: Node | str) -> list[T]:
        name, path = (node, node) if isinstance(node, str) else (node.name, node.path)
        # A key that is the full name of a member refers to no other.
        suffixes = (key for key in maps if name.endswith(f"/{key}") or path.endswith(f"/{key}"))
        keys = [name, *(key for key in suffixes if key not in self.nodes)]
        return next((maps[key] for key in keys if key in maps), []) if self.contains_node(node) else []

    def add_inner_node(self, name: str, op: str, *inputs: int | str | None, **fields: Any) -> InnerNode:
        self.inner_nodes.append(node := InnerNode(name=name, op=op, inputs=list(inputs), **fields))
        return node

    def inner_node(self, name: str) -> InnerNode:
        for node in self.inner_nodes:
            if node.name == name:
                return node
        raise KeyError(f"there is no inner node named {name!r}")


def describe_region(region: Region, input_duplicates: Mapping[Port, Port] = {}) -> dict[str, Any]:
    """Return the fields of a result that define `region`. `input_duplicates` maps other tensors to equal inputs."""
    roles: dict[Port | None, Any] = {}
    for index, port in enumerate(region.inputs):
        if port:
            roles[port] = [i for i, other in enumerate(region.inputs) if other is port] if port in roles else index
    roles |= {duplicate: roles[port] for duplicate, port in input_duplicates.items()}
    inputs = {
        node.name: [roles.get(port) for port in node.inputs]
        for node in region.members
        if any(p in roles or not (p.node in region.members or p.node.is_constant) for p in node.inputs if p)
    }
    outputs = {
        port.node.name: [region.outputs.index(p) if p in region.outputs else None for p in port.node.outputs]
        for port in region.outputs
    }
    return {"nodes": [node.name for node in region.members], "inputs": inputs, "outputs": outputs}
