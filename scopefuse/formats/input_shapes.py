"""The shapes that a user declares for a model's inputs."""

import re
from collections.abc import Sequence

from scopefuse.errors import ModelError
from scopefuse.graph.tensor_info import TensorInfo

_MALFORMED_NUMBER = re.compile(r"[-+.\d][^*]*|\s*")


def check_input_shape(name: str, sizes: Sequence[int | str], declared: TensorInfo) -> None:
    """Raise `ModelError` unless `sizes` is well formed and has the rank that the file declares, if it declares one."""
    for size in sizes:
        if _MALFORMED_NUMBER.fullmatch(size) if isinstance(size, str) else size < 0:
            form = f"give a number or a name for each axis, as in {name}=batch,8"
            raise ModelError(f"the shape of input {name!r} has the size {size!r}; {form}")
    if declared.shape is not None and len(declared.shape) != len(sizes):
        example = ",".join(str(size) if isinstance(size, int) else "?" for size in declared.shape)
        ranks = f"rank {len(sizes)}, but the model declares rank {len(declared.shape)}"
        raise ModelError(f"the shape of input {name!r} has {ranks}; the form is {name}={example}")
