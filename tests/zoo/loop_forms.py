"""One computation frozen in each of TensorFlow's three loop representations."""

from .libraries import freezing, tf

FORMS = ("frames", "while", "lowered")


def in_form(form, build, **shapes):
    """A GraphDef with outputs y0, y1... An input is a float32 shape, or a (shape, dtype) pair."""
    specs = [tf.TensorSpec(*(s if isinstance(s, tuple) else (s, tf.float32)), name) for name, s in shapes.items()]

    def named(*inputs):
        return [tf.identity(y, f"y{index}") for index, y in enumerate(tf.nest.flatten(build(*inputs)))]

    if form != "frames":
        function = tf.function(named, autograph=False).get_concrete_function(*specs)
        frozen = freezing.convert_variables_to_constants_v2(function, lower_control_flow=form == "lowered")
        return frozen.graph.as_graph_def()
    tf.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, tf.Session() as session:
            outputs = named(*(tf.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs))
            session.run(tf.global_variables_initializer())
            return tf.graph_util.convert_variables_to_constants(
                session, graph.as_graph_def(), [y.op.name for y in outputs]
            )
    finally:
        tf.enable_control_flow_v2()
