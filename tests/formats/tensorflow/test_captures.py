import numpy as np
import tensorflow as tf

import scopefuse


def test_tensors_that_a_custom_gradient_captures_keep_their_names(tmp_path):
    def layer(x):
        with tf.name_scope("block"):
            return tf.nn.silu(x * 2) + 1

    module, x = tf.Module(), tf.constant([-1.0, 2.0])
    module.f = tf.function(layer, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(
        module, tmp_path / "old", options=tf.saved_model.SaveOptions(experimental_custom_gradients=True)
    )
    fused = scopefuse.fuse(tmp_path / "old", wrap="block")
    fused.save(tmp_path / "new")
    assert fused.report.counts["Block"]
    np.testing.assert_allclose(tf.saved_model.load(tmp_path / "new").f(x), layer(x), rtol=1e-6)
