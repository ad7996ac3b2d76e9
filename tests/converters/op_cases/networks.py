"""Matrix products, convolutions, image ops and control flow."""

import numpy as np

from tests.converters.models import tf2 as tf
from tests.converters.op_cases.inputs import (
    BOXES,
    CHANNELS,
    F32,
    FINITE,
    I32,
    IMAGE,
    INF,
    KERNEL,
    LARGE,
    PADDINGS,
    ROWS,
    SCORES,
    STRIDED,
    TABLE,
    UNIT,
    VOLUME,
    WORDS,
    X_INT,
    Case,
    Constant,
    X,
    expand,
    grid,
    i32,
)
from tests.zoo.libraries import tf as tf1

VALID = {"strides": UNIT, "padding": "VALID"}

EQUATIONS = (
    "abc,cd->abd", "abc,dc->abd", "abc,cde->abde", "aecd,abcd->acbe", "acbe,aecd->abcd", "abcd,cde->abe",
    "...c,cd->...d", "ab,ab->a", "a,b->ab", "aA,Ab->ab", "ab,cd->ac", "ab,bc->", "abc,cd->ad",
    "...a,...a->...", "BTNH,BSNH->BNTS", "...ab,...bc->...ac",
)  # fmt: skip


def make_einsum_case(equation):
    terms = equation.partition("->")[0].replace("...", "yz").split(",")
    operands = tuple(grid(*(2 + ord(label) % 3 for label in term)) for term in terms)
    return Case(lambda equation, *x: tf.raw_ops.Einsum(inputs=x, equation=equation), (equation, *operands), min_size=1)


LINEAR_ALGEBRA = [
    *expand("MatMul", grid(4, 4), X[0, :, :4], transpose_a=(False, True), transpose_b=(False, True)),
    *expand("MatMul", (ROWS, grid(0, 3)), ROWS.T),
    *expand("MatMul", LARGE[0], X_INT[0].T),
    *expand("MatMul", grid(2, 0), grid(0, 3)),
    *expand("BatchMatMul BatchMatMulV2", X[..., :4], X[..., 1:], adj_x=(False, True), adj_y=(False, True)),
    *expand("BatchMatMulV2", X[:, None], grid(2, 5, 1)),
    *expand("BatchMatMulV3", X, grid(5, 2), Tout="float32"),
    *expand("BatchMatMulV3", X_INT.astype(np.int8) * 15, grid(5, 2, dtype=np.int8), Tout="int32", since=10),
    *expand(lambda x, y, z: 2 * tf.matmul(x, y, transpose_b=True) + 0.5 * z, X[0], X[1], (CHANNELS, grid(2, 4, 4))),
    *expand(lambda x, y, z: tf.nn.bias_add(x @ y, z), ROWS, grid(3, 4), CHANNELS),
    *map(
        make_einsum_case,
        (
            *EQUATIONS,
            "abc->ca",
        ),
    ),
    *expand("MatrixDeterminant", X[..., :4], atol=1e-5),
    *expand(lambda x, n: tf.abs(tf.signal.rfft(x, [n])), grid(3, 8), (8, 4, 16), atol=1e-5, since=11),
    *expand(lambda x: tf.abs(tf.signal.stft(x, 8, 4)), grid(2, 32), is_fixed_size=True, atol=1e-5, since=11),
    *expand(lambda x: tf.abs(tf.signal.rfft2d(x, [4, 8])), grid(3, 4, 8), atol=1e-5, since=13),
]


def convolve(x, kernel=KERNEL, padding="SAME", **options):
    return tf.nn.conv2d(x, kernel, 1, padding, **options)


def normalize_batch(x, op="FusedBatchNormV3", **attrs):
    statistics = {"scale": CHANNELS, "offset": -CHANNELS, "mean": CHANNELS / 2, "variance": abs(CHANNELS)}
    return getattr(tf.raw_ops, op)(x=x, **statistics, **{"is_training": False, **attrs})[0]


def convolve_blocks(x, strides, paddings):
    blocks = tf.nn.conv2d(tf.space_to_batch(x, [2, 2], paddings), KERNEL, strides, "VALID")
    return tf.batch_to_space(blocks, [2, 2], [[0, 0], [0, 0]])


CONVOLUTIONS = [
    *expand("Conv2D", IMAGE, (Constant(KERNEL), Constant(KERNEL[:, :, :2])), strides=(UNIT, STRIDED), padding=PADDINGS),
    *expand("Conv2D", IMAGE, (KERNEL, Constant(KERNEL[:1, :1])), strides=[1, 3, 3, 1], padding="SAME"),
    *expand("Conv2D", IMAGE, Constant(KERNEL), strides=UNIT, padding=PADDINGS, dilations=STRIDED),
    *expand(
        "Conv2D DepthwiseConv2dNative",
        IMAGE,
        Constant(KERNEL),
        strides=STRIDED,
        padding="EXPLICIT",
        explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
    ),
    *expand("DepthwiseConv2dNative", IMAGE, Constant(KERNEL), strides=(UNIT, STRIDED), padding=PADDINGS),
    *expand("Conv3D", VOLUME, Constant(grid(2, 3, 1, 4, 2)), strides=[1, 2, 1, 2, 1], padding=PADDINGS),
    *expand(
        lambda x, stride, padding: tf.nn.conv2d_transpose(
            x, KERNEL, [tf.shape(x)[0], 7 * stride, 6 * stride, 4], stride, padding
        ),
        IMAGE,
        (1, 2, 3),
        "SAME",
        since=12,
    ),
    *expand(
        "Conv2DBackpropInput",
        ([2, 15, 12, 4], [2, 16, 13, 4], i32(2, 16, 13, 4)),
        Constant(KERNEL),
        IMAGE,
        strides=STRIDED,
        padding="VALID",
        since=12,
    ),
    *expand(
        "Conv2DBackpropInput",
        ([2, 14, 12, 4], [2, 13, 11, 4], i32(2, 13, 11, 4)),
        Constant(KERNEL),
        IMAGE,
        strides=STRIDED,
        padding="SAME",
        since=10,
    ),
    *expand(
        "Conv3DBackpropInputV2",
        [2, 8, 5, 6, 2],
        Constant(grid(2, 3, 3, 2, 4)),
        VOLUME,
        strides=[1, 2, 1, 2, 1],
        padding="SAME",
    ),
    *expand(lambda x, padding: tf.nn.atrous_conv2d(x, KERNEL, 2, padding), IMAGE, PADDINGS, since=11),
    *expand(
        lambda x, padding: tf.nn.convolution(x, KERNEL[0], padding=padding, dilations=2), IMAGE[0], PADDINGS, since=11
    ),
    *expand(convolve_blocks, IMAGE, (1, 2), [[1, 2], [2, 2]], since=11),
    *expand(
        lambda x, padding: convolve(tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]), padding=padding),
        IMAGE,
        (*PADDINGS, [[0, 0], [1, 0], [1, 1], [0, 0]]),
    ),
    *expand(lambda x, layout: tf.nn.bias_add(convolve(x), CHANNELS, layout), grid(2, 4, 4, 4), ("NHWC", "NCHW")),
    *expand(lambda x: tf.nn.relu(normalize_batch(convolve(x))), IMAGE, atol=1e-4),
    *expand(
        lambda x, op: normalize_batch(x, op),
        IMAGE,
        ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
        atol=1e-5,
    ),
    *expand(
        lambda x, factor: normalize_batch(x, is_training=True, exponential_avg_factor=factor),
        IMAGE,
        (1.0, 0.5),
        atol=1e-5,
    ),
    *expand(lambda x: normalize_batch(x, data_format="NCHW"), grid(2, 4, 3, 4), atol=1e-5),
    *expand("MaxPool AvgPool", IMAGE, ksize=[1, 3, 2, 1], strides=(UNIT, STRIDED), padding=PADDINGS, atol=1e-6),
    *expand("MaxPool", IMAGE, ksize=UNIT, strides=STRIDED, padding="SAME"),
    *expand(
        "MaxPool",
        IMAGE,
        ksize=[1, 3, 2, 1],
        strides=UNIT,
        padding="EXPLICIT",
        explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
    ),
    *expand("MaxPool", tuple(np.tile(ROWS[:, None, :, None], n) for n in (1, 16)), ksize=[1, 1, 3, 1], **VALID),
    *expand("MaxPool", tuple(np.full((1, 4, 4, 1), -INF, dtype) for dtype in ("f4", "f2")), ksize=STRIDED, **VALID),
    *expand("MaxPool3D", ROWS[3:, None, None, :, None], ksize=[1, 1, 1, 3, 1], strides=[1] * 5, padding="VALID"),
    *expand("MaxPoolV2", IMAGE, STRIDED, STRIDED, padding=PADDINGS),
    *expand("MaxPool3D AvgPool3D", VOLUME, ksize=[1, 2, 3, 2, 1], strides=[1, 2, 1, 2, 1], padding=PADDINGS, atol=1e-6),
    *expand(
        "MaxPoolWithArgmax",
        IMAGE,
        ksize=STRIDED,
        strides=STRIDED,
        padding=PADDINGS,
        include_batch_in_index=(False, True),
        since=11,
    ),
    *expand("LRN", IMAGE, depth_radius=(1, 5), bias=2.0, alpha=0.5, beta=(0.5, 0.75)),
]

# tf2onnx's transpose optimizer moves the convolution's output transpose through each of these.
EPILOGUES = (
    lambda y: y + 1, lambda y: y + CHANNELS, lambda y: y + CHANNELS[:, None], lambda y: y * CHANNELS,
    lambda y: y * CHANNELS[:, None], lambda y: CHANNELS - y, lambda y: y + grid(2, 1, 1, 1, 4),
    lambda y: y * grid(1, 1, 1, 1, 4), lambda y: tf.maximum(y, CHANNELS), lambda y: tf.add_n([y, y, y * y]),
    lambda y: tf.concat([y, -y], -1), lambda y: tf.split(y, 2, -1), lambda y: tf.argmax(y, 1), lambda y: tf.shape(y),
    lambda y: tf.reduce_mean(y, [1, 2]), lambda y: tf.reduce_sum(y, -1, True), lambda y: tf.reduce_max(y, [1, 2]),
    lambda y: tf.nn.softmax(y / 8), lambda y: tf.pad(y, [[0, 0], [1, 0], [0, 2], [3, 0]]), lambda y: y[:, 1:, 2],
    lambda y: tf.tile(y, [1, 2, 1, 3]), lambda y: tf.expand_dims(y, 2), lambda y: tf.transpose(y, [0, 2, 3, 1]),
)  # fmt: skip

LAYOUT = [
    *expand(
        lambda x, epilogue: tf.nest.map_structure(tf.negative, EPILOGUES[epilogue](convolve(x))),
        grid(2, 4, 4, 4),
        tuple(range(len(EPILOGUES))),
    ),
    *expand(lambda x: convolve(convolve(x) * CHANNELS) + convolve(-x), IMAGE),
    *expand(
        lambda x, k: convolve(tf.exp(convolve(x, k) * 0.125), k) * CHANNELS, IMAGE / 8, Constant(KERNEL), atol=1e-4
    ),
    *expand(lambda x: (convolve(x) + (bias := tf.constant(CHANNELS.reshape(1, 1, 1, 4))), x[0, 0] * bias), IMAGE),
]

RESIZES = "ResizeBilinear ResizeNearestNeighbor"
IMAGES = [
    *expand(RESIZES, IMAGE, [14, 18], half_pixel_centers=(False, True), atol=1e-5),
    *expand(
        RESIZES,
        grid(2, 23, 41, 1),
        ([13, 1], [3, 47]),
        half_pixel_centers=(False, True),
        atol=2e-5,
    ),
    *expand(RESIZES, grid(3, 4, 5, 2), i32(9, 4), atol=1e-5),
    *expand(RESIZES, IMAGE, ([13, 1], [3, 11]), align_corners=True, atol=1e-5),
    *expand(RESIZES, grid(1, 3, 4, 2, dtype=np.uint8), [5, 7], half_pixel_centers=True, atol=1e-4),
    *expand("ResizeBicubic", IMAGE, [13, 4], half_pixel_centers=(False, True), atol=1e-5, since=11),
    *expand(lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 3, "nearest"), IMAGE),
    *expand("ResizeNearestNeighbor", grid(1, 2, 14, 1), [82, 41], half_pixel_centers=(False, True)),
    *expand(
        "CropAndResize",
        IMAGE,
        BOXES,
        i32(0, 1, 1, 0, 1, 0),
        ([3, 4], [1, 1]),
        extrapolation_value=5.0,
        atol=1e-5,
        since=11,
    ),
    *expand("NonMaxSuppressionV2", BOXES, SCORES, (0, 9), (0.5, 0.0)),
    *expand("NonMaxSuppressionV3", BOXES, SCORES, (2, 9), 0.5, (0.5, -INF)),
    *expand("NonMaxSuppressionV4", BOXES, SCORES, 9, 0.4, 0.25, pad_to_max_output_size=(False, True)),
    *expand("NonMaxSuppressionV5", BOXES, SCORES, 9, 0.4, 0.25, 0.0, pad_to_max_output_size=(False, True), since=11),
    *expand(
        "CombinedNonMaxSuppression",
        np.stack([BOXES, BOXES / 2])[:, :, None],
        np.random.default_rng(0).random((2, 6, 3), np.float32) - 0.7,
        2,
        9,
        0.4,
        -INF,
        pad_per_class=(False, True),
        is_fixed_size=True,
        since=12,
    ),
    *expand("AdjustContrastv2 AdjustHue", abs(IMAGE[..., :3]) / 2, 0.3, atol=1e-5),
    *expand("FakeQuantWithMinMaxArgs", np.append(FINITE, X), min=(-6.0, -0.5), max=(6.0, 127.0), atol=1e-6),
    *expand("FakeQuantWithMinMaxVars", X, -1.0, 1.5, num_bits=4, narrow_range=(False, True), atol=1e-6),
    *expand(
        "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", X, -1.0, 1.5, range_given=(False, True), atol=1e-6, since=13
    ),
    *expand("QuantizeAndDequantizeV3", X, -1.0, 1.5, 8, atol=1e-6, since=13),
    *expand("CTCGreedyDecoder", X.transpose(1, 0, 2), i32(4, 0, 2), merge_repeated=(False, True)),
]


def look_up(keys):
    table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64, shared_name="table")
    if tf.executing_eagerly():
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=TABLE[0], values=TABLE[1])
    values = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=np.int64(-1))
    return values, tf.raw_ops.LookupTableSizeV2(table_handle=table)


def accumulate(x):
    return tf.scan(lambda total, row: tf.transpose(tf.transpose(total) * 2) + row, x, tf.zeros_like(x[0]))


def collect_rows(x, grows):
    rows = tf.TensorArray(x.dtype, 0 if grows else 3, dynamic_size=grows, element_shape=x.shape)
    return tf.while_loop(
        lambda i, _: i < 3, lambda i, rows: (i + 1, rows.write(i, x * tf.cast(i, x.dtype))), (0, rows)
    )[1].stack()


def run_block_cell(x, clip, peephole):
    state, weights = x[:, :4], grid(9, 16)
    return tf.raw_ops.LSTMBlockCell(
        x=x, cs_prev=state, h_prev=-state, w=weights, wci=CHANNELS, wcf=-CHANNELS, wco=CHANNELS / 2, b=weights[0],
        cell_clip=clip, use_peephole=peephole,
    )  # fmt: skip


CONTROL_FLOW = [
    *expand(lambda x, flag: tf.cond(flag, lambda: tf.math.log(x), lambda: -x), F32, (np.array(True), np.array(False))),
    *expand(
        lambda x, n: tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, x // 2), (0, x)),
        I32,
        (np.array(0, np.int32), np.array(3, np.int32)),
    ),
    *expand(
        lambda x: tf.while_loop(lambda x: True, lambda x: [x * tf.random.uniform([], 2, 2)], [x], maximum_iterations=3),
        X,
    ),
    *expand(collect_rows, X, (True, False), since=11),
    *expand(lambda x: tf.cond(tf.size(x) > 2, lambda: x + tf.random.uniform([], 1, 1), lambda: x), X),
    *expand(accumulate, X, min_size=1, since=11),
    *expand(lambda x: tf.map_fn(lambda row: tf.where(row > 0, 1 / row, 0), x), X, min_size=1, since=11),
    *expand(lambda x: tf1.placeholder_with_default(tf.constant(2.0), []) * x, X),
    *expand(look_up, WORDS),
    *expand(run_block_cell, X[0], 0.5, (False, True), atol=1e-6),
]
