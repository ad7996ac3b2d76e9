"""Selecting scopes by `GLOB[=OP]`, as `--wrap` and `--outline` do."""

from collections.abc import Container, Iterator
from fnmatch import fnmatchcase

from scopefuse.backend.builder import identifier
from scopefuse.errors import Refusal, ScopefuseError
from scopefuse.rules import matching
from scopefuse.scopes.tree import Scope


class ScopeSelector:
    """`option` is the command-line option that `request` was given to."""

    def __init__(self, request: str, option: str) -> None:
        glob, equals, op = request.rpartition("=")
        self._glob, self._op = (glob.strip("/"), op) if equals else (op.strip("/"), "")
        if not self._glob or (equals and not op):
            raise ScopefuseError(f"{option} takes GLOB or GLOB=OP, not {request!r}")
        self.mismatch = Refusal(f"no scope or class matches {self._glob}", hint="`scopefuse tree` lists them")

    def select_scopes(self, root: Scope, defined_ops: Container[str]) -> Iterator[tuple[Scope, str]]:
        """Yield each matching scope with the name of its op. A derived name does not collide with `defined_ops`."""
        for scope in find_outermost_scopes(root, self._glob):
            derived = derive_op_name(scope)
            yield scope, self._op or derived + "Scope" * (derived in defined_ops)


def find_outermost_scopes(root: Scope, glob: str) -> Iterator[Scope]:
    """Yield the scopes whose path or class matches `glob`, except descendants of a match."""
    worklist = list(reversed(root.children.values()))
    while worklist:
        scope = worklist.pop()
        names = filter(None, (scope.path, scope.class_name, scope.class_name.rpartition(".")[2]))
        if any(name == glob or fnmatchcase(name, glob) for name in names):
            # TensorFlow puts an op's constants, and each variable, in a scope without compute nodes.
            if matching.filter_compute_nodes(scope.all_nodes):
                yield scope
        else:
            worklist += reversed(scope.children.values())


def derive_op_name(scope: Scope) -> str:
    if scope.class_name:
        return scope.class_name.rpartition(".")[2]
    words = identifier(scope.last_name.rstrip("0123456789.") or "Scope").split("_")
    return "".join(word[:1].upper() + word[1:] for word in words) or "Scope"
