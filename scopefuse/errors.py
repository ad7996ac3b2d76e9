"""The exception types."""

from typing import Protocol


class ScopefuseError(Exception):
    """A failure with a message meant for the user."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class ModelError(ScopefuseError):
    """The model cannot be read or written."""


class GraphError(ScopefuseError):
    """An invalid edit or query. The graph is unchanged."""


class PluginError(ScopefuseError):
    """A plugin failed to load, raised an exception, or violated its contract."""


class Named(Protocol):
    name: str


class Refusal(Exception):
    """Rejects one candidate. The run continues, and the report records `reason`."""

    def __init__(self, reason: str, *, at: Named | None = None, hint: str = "", near: bool = True) -> None:
        super().__init__(reason)
        self.reason = reason
        self.at = at
        self.hint = hint
        self.near = near
        self.error: float | None = None
        """The numerical difference, if that is the reason."""


def require(condition: object, reason: str, *, at: Named | None = None, hint: str = "", near: bool = True) -> None:
    """Raise `Refusal(reason)` unless `condition` is true."""
    if not condition:
        raise Refusal(reason, at=at, hint=hint, near=near)


def truncate_message(error: object) -> str:
    """Return `error` as one line. A long message keeps its start (the location) and its end (the cause)."""
    text = " ".join(str(error).split())
    return text if len(text) <= 500 else f"{text[:200]} ... {text[-300:]}"
