"""For plugins' tests: build small models, and assert how a pass treats them and their mutants."""

from scopefuse.testing.assertions import assert_fuses, assert_refuses, assert_refuses_lookalikes
from scopefuse.testing.building import Tensor, build, name_scope
from scopefuse.testing.mutation import Mutant, mutants

__all__ = [
    "Mutant",
    "Tensor",
    "assert_fuses",
    "assert_refuses",
    "assert_refuses_lookalikes",
    "build",
    "mutants",
    "name_scope",
]
