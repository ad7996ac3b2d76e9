"""Op signatures: how many outputs a node has, their types and their names, and the defaults of its attributes."""

from collections.abc import Iterable
from functools import cache

from scopefuse.formats.schemas import SCHEMA_DIRECTORY, message_class
from scopefuse.formats.tensorflow import protos
from scopefuse.formats.tensorflow.protos import REF_OFFSET, has_type
from scopefuse.limits import MAX_OUTPUTS, check_limit


@cache
def _load_registered_ops() -> dict[str, protos.OpDef]:
    ops = message_class("tensorflow.OpList").FromString((SCHEMA_DIRECTORY / "tensorflow_ops.binpb").read_bytes())
    return {op.name: op for op in ops.op}


class Signature:
    def __init__(self, op_def: protos.OpDef) -> None:
        self.op_def = op_def
        self.stateful: bool = op_def.is_stateful
        self.defaults = {attr.name: attr.default_value for attr in op_def.attr if attr.HasField("default_value")}
        self.takes_functions = any(attr.type in ("func", "list(func)") for attr in op_def.attr)
        variadic = any(arg.number_attr or arg.type_list_attr for arg in op_def.output_arg)
        self._fixed_output_names = None if variadic else [f"{arg.name}:0" for arg in op_def.output_arg]

    def matches(self, node: protos.NodeDef, input_count: int) -> bool:
        """Return whether `node` has the input count and the attribute types of this signature."""
        typed = all(has_type(node.attr[attr.name], attr.type) for attr in self.op_def.attr if attr.name in node.attr)
        return typed and input_count == len(self.input_types(node)) and bool(input_count or not self.op_def.input_arg)

    def output_names(self, node: protos.NodeDef) -> list[str]:
        """Return each output's name within a function body, `argument:index`."""
        if self._fixed_output_names is not None:
            return self._fixed_output_names
        counts = [(arg.name, len(self._get_type_codes(arg, node))) for arg in self.op_def.output_arg]
        return [f"{name}:{index}" for name, count in counts for index in range(count)]

    def output_types(self, node: protos.NodeDef) -> list[int]:
        return [code for arg in self.op_def.output_arg for code in self._get_type_codes(arg, node)]

    def input_types(self, node: protos.NodeDef) -> list[int]:
        return [code for arg in self.op_def.input_arg for code in self._get_type_codes(arg, node)]

    def _get_type_codes(self, arg: protos.OpDef.ArgDef, node: protos.NodeDef) -> list[int]:
        if arg.type_list_attr:
            return list(attr.list.type) if (attr := self._get_attribute(arg.type_list_attr, node)) else []
        code = arg.type or (attr.type if (attr := self._get_attribute(arg.type_attr, node)) else 0)
        count = (attr.i if (attr := self._get_attribute(arg.number_attr, node)) else 0) if arg.number_attr else 1
        check_limit(count, MAX_OUTPUTS, "inputs or outputs of one node")
        return [code + REF_OFFSET * arg.is_ref] * count

    def _get_attribute(self, name: str, node: protos.NodeDef) -> protos.AttrValue | None:
        return node.attr[name] if name in node.attr else self.defaults.get(name)


class Signatures:
    """TensorFlow's ops and a model's functions, which take precedence."""

    def __init__(self, functions: Iterable[protos.FunctionDef]) -> None:
        self.functions = {function.signature.name: function for function in functions}
        self._cache: dict[str, Signature | None] = {}

    def get(self, op: str) -> Signature | None:
        if op not in self._cache:
            op_def = self.functions[op].signature if op in self.functions else _load_registered_ops().get(op)
            self._cache[op] = None if op_def is None else Signature(op_def)
        return self._cache[op]
