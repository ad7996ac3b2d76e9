"""Find the layers in a TensorFlow or ONNX graph, check what they compute, and fuse each into one op.

The names are listed in `scopefuse.public`. They load on first use, so that `--help` waits for none of them.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scopefuse.converters.conversion import convert as convert
    from scopefuse.formats.tensorflow.builder import TensorFlowBuilder as TensorFlowBuilder
    from scopefuse.public import *  # noqa: F403
    from scopefuse.replay import apply as apply
else:
    # Fusing an ONNX model needs none of these.
    _MODULES = {
        "apply": "replay",
        "convert": "converters.conversion",
        "TensorFlowBuilder": "formats.tensorflow.builder",
    }

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and find_spec(f"scopefuse.{name}"):
            return import_module(f"scopefuse.{name}")
        home = import_module(f"scopefuse.{_MODULES.get(name, 'public')}")
        if not hasattr(home, name):
            raise AttributeError(f"module 'scopefuse' has no attribute {name!r}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return [*_MODULES, *__getattr__("__all__")]
