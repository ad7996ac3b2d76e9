import numpy as np
import pytest

import scopefuse
from scopefuse import Interpreter, Refusal, Trials, enclose
from tests.zoo.libraries import tf
from tests.zoo.loop_forms import FORMS, in_form


def region_of(build, form="frames", shape=(None,)):
    model = in_form(form, build, x=list(shape))
    view = scopefuse.fuse(model, outputs=["y0"], disable=["nn"]).graphs[0]
    return enclose([view.graph["x"].output], [view.graph["y0"].output], view.frames)


@pytest.mark.parametrize("form", FORMS)
def test_only_the_branch_that_is_taken_runs(form):
    interpreter = Interpreter(
        region_of(lambda x: tf.cond(tf.size(x) > 2, lambda: x[2], lambda: tf.constant(7.0)), form)
    )
    assert [interpreter.run([np.arange(size, dtype=float)])[0] for size in (1, 4, 2)] == [7, 2, 7]


def test_shapes_may_depend_on_the_data():
    interpreter = Interpreter(region_of(lambda x: tf.gather(x, tf.where(x > 0)[:, 0])))
    assert interpreter.run([np.array([1.0, -2.0, 3.0])])[0].tolist() == [1, 3]
    assert interpreter.run([np.array([-1.0])])[0].shape == (0,)


def test_a_static_size_stands_for_a_smaller_one():
    interpreter = Interpreter(region_of(lambda x: tf.reshape(x, [4096, 2, 3]), shape=(4096, 6)))
    assert interpreter.run([np.zeros((5, 6))])[0].shape == (5, 2, 3)


@pytest.mark.parametrize(
    ("build", "because"),
    [
        (lambda x: tf.fill([tf.size(x), 1 << 20, 1 << 20], 1.0), "too large"),
        (lambda x: tf.range(tf.reduce_sum(x) * 1e15), "too large"),
        (lambda x: tf.tile(x[:, None], [1 << 20, 1 << 20]), "too large"),
        (lambda x: tf.math.cumprod(x), "no reference implementation"),
        (lambda x: x[5], "cannot be evaluated"),
    ],
)
def test_what_cannot_be_run_is_refused(build, because):
    with pytest.raises(Refusal, match=because):
        Interpreter(region_of(build)).run([np.ones(3)])


def test_a_region_must_be_closed():
    with pytest.raises(Refusal, match="also depends on other"):
        region_of(lambda x: x + tf.placeholder(tf.float32, [], "other"))


def test_trials_must_cover_every_branch():
    region = region_of(lambda x: tf.where(tf.equal(x, 50.0), x, x * 2))
    with pytest.raises(Refusal, match="no test input covers every branch"):
        Trials("Double", lambda x: x * 2, lambda *_: [[np.arange(3.0)]])(region, {})
    with pytest.raises(Refusal, match="differs from Double"):
        Trials("Double", lambda x: x * 2, lambda *_: [[np.arange(60.0)]])(region, {})
