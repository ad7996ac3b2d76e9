"""A test case, and a registry of case builders."""

from dataclasses import dataclass


@dataclass
class Case:
    """A model, inputs to run it on, and what a fuser must and must not find in it."""

    model: object  # a GraphDef or a ModelProto
    feeds: list  # one dict of arrays per run
    outputs: list  # tensor names
    layers: dict  # fused type -> how many must be fused; layers that are already one op are not counted
    never: tuple = ()  # types that the model only appears to contain
    atol: float = 1e-4

    @property
    def is_onnx(self):
        return is_onnx(self.model)


def is_onnx(model):
    return model.DESCRIPTOR.name == "ModelProto"


class Registry(dict):
    """Case builders by name. As a decorator, it adds a builder under its prefix and the function's name."""

    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix

    def __call__(self, build):
        self[f"{self.prefix}_{build.__name__}"] = build
        return build
