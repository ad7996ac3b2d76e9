"""The interface through which a graph queries its file format."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from scopefuse.graph.tensor_info import Array, TensorInfo

if TYPE_CHECKING:
    from scopefuse.graph.core import Node, Port


class Dialect(Protocol):
    """What only the file format can say about a node. It is asked lazily, since most nodes are never looked at."""

    scope_delimiter: str
    """What separates the scopes in a node's name, as a slash always does."""

    def attributes(self, node: Node) -> Mapping[str, Any]: ...

    def array(self, node: Node) -> Array: ...

    def declared(self, port: Port) -> TensorInfo: ...

    def serialize_attributes(self, node: Node) -> Hashable | None:
        """A key for the native op and its attributes, apart from bodies and annotations. None if there is none."""

    def scopes(self, node: Node) -> Sequence[tuple[str, str]]:
        """The name and the class (or "") of each scope around a node, outermost first."""


def split_scopes(name: str, delimiter: str) -> Sequence[tuple[str, str]]:
    """The scopes that `name` is in, for `Dialect.scopes`. Both `delimiter` and a slash separate them."""
    return _split_path(name.replace(delimiter, "/").rpartition("/")[0])


@lru_cache(maxsize=256)
def _split_path(path: str) -> Sequence[tuple[str, str]]:
    return tuple((part, "") for part in path.split("/") if part)
