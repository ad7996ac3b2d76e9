"""The names by which a result's lowering is chosen, as `--tune` does."""

from collections.abc import Sequence

from scopefuse.backend.targets import Lowering
from scopefuse.errors import ScopefuseError

ORIGINAL = "original"
"""Chooses no lowering, and so the target's fallback."""


def name_lowerings(lowerings: Sequence[Lowering]) -> dict[str, Lowering]:
    """Return the lowerings of one type as `target.function`, with a number where that is not unique."""
    named: dict[str, Lowering] = {}
    for index, lowering in enumerate(lowerings):
        function = getattr(lowering.emit, "func", lowering.emit)
        name = f"{lowering.target}.{getattr(function, '__name__', 'lowering').strip('_<>')}"
        named[f"{name}.{index}" if name in named else name] = lowering
    return named


def select_lowerings(lowerings: Sequence[Lowering], choice: str | None, result_name: str) -> dict[str, Lowering]:
    """Return the lowerings to try, by name: all of them, or only the chosen one."""
    named = name_lowerings(lowerings)
    if choice is None:
        return named
    if choice != ORIGINAL and choice not in named:
        raise ScopefuseError(
            f"{result_name} has no lowering {choice!r}; the choices are {', '.join([*named, ORIGINAL])}"
        )
    return {name: lowering for name, lowering in named.items() if name == choice}
