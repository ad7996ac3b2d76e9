from scopefuse.graph.fingerprint import canonicalize_tensor_infos
from scopefuse.graph.symbolic_dims import Dim, unify_dims
from scopefuse.graph.tensor_info import TensorInfo


def compute_key(*shapes):
    return canonicalize_tensor_infos(tuple(TensorInfo.intern("float32", shape) for shape in shapes))


def test_only_the_naming_of_symbols_is_ignored():
    a, b, c, d, e, f = (Dim.fresh() for _ in range(6))
    unify_dims(e, f)
    assert compute_key((a, b), (a * b, 8)) == compute_key((d, c), (c * d, 8))
    assert compute_key((a, b), (a, 8)) != compute_key((a, b), (b, 8))
    assert compute_key((a, b)) != compute_key((a, a))
    assert compute_key((a, b)) != compute_key((e, f))
