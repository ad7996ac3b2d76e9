"""Transformer layers of either format, with every arrangement that the block passes recognize."""

from contextlib import nullcontext
from itertools import count

import numpy as np

from scopefuse.testing import build, name_scope
from tests.zoo.data import noise

WIDTH, HEADS, HIDDEN = 16, 2, 24
BATCH, LENGTH, MEMORY_LENGTH = 3, 5, 7
SHAPE = (BATCH, LENGTH, WIDTH)


class Layers:
    """Creates a new weight for every use. Without `named`, no node is in a scope."""

    def __init__(self, *, named=True):
        self._seeds = count()
        self.scope = name_scope if named else lambda name: nullcontext()

    def create_weight(self, *shape):
        return noise(str(next(self._seeds)), shape, 0.3)

    def project(self, x, width, name, *, bias=True):
        with self.scope(name):
            y = x @ self.create_weight(x.shape[-1], width)
            return y + self.create_weight(width) if bias else y

    def normalize(self, x, name="norm"):
        with self.scope(name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.create_weight(WIDTH)

    def attend(self, x, memory=None, past=None, name="attention"):
        def split_heads(y):
            return y.reshape(BATCH, -1, HEADS, WIDTH // HEADS).transpose(0, 2, 1, 3)

        with self.scope(name):
            sources = zip((x, memory or x, memory or x), "qkv", strict=True)
            q, k, v = (split_heads(self.project(source, WIDTH, role)) for source, role in sources)
            if past:
                k, v = self.present = [np.concatenate(pair, axis=2) for pair in zip(past, (k, v), strict=True)]
            scores = q @ k.transpose(0, 1, 3, 2) * 0.25
            exponentials = np.exp(scores - scores.max(-1, keepdims=True))
            context = exponentials / exponentials.sum(-1, keepdims=True) @ v
            return self.project(context.transpose(0, 2, 1, 3).reshape(SHAPE), WIDTH, "output")

    def feed_forward(self, x, *, gated=False, activate=lambda y: y * y.sigmoid()):
        with self.scope("mlp"):
            hidden = activate(self.project(x, HIDDEN, "up", bias=not gated))
            hidden = hidden * self.project(x, HIDDEN, "values", bias=False) if gated else hidden
            return self.project(hidden, WIDTH, "down", bias=not gated)

    def apply_pre_norm(self, x, memory=None, past=None):
        x = x + self.attend(self.normalize(x, "norm_1"), past=past)
        if memory:
            x = x + self.attend(self.normalize(x, "norm_2"), memory, name="cross_attention")
        return x + self.feed_forward(self.normalize(x, "norm_3"), gated=True)

    def apply_post_norm(self, x):
        x = self.normalize(self.attend(x) + x, "norm_1")
        return self.normalize(self.feed_forward(x) + x, "norm_2")

    def apply_shifted(self, x):
        """As in Swin, the branch forks where it rolls its result."""
        y = self.attend(self.normalize(x, "norm_1"))
        parts = [y.native("Slice", *(np.array([n]) for n in bounds)) for bounds in ((2, LENGTH, 1), (0, 2, 1))]
        x = x + np.concatenate(parts, axis=1)
        return x + self.feed_forward(self.normalize(x, "norm_2"))

    def apply_parallel(self, x):
        normalized = self.normalize(x)
        return self.attend(normalized) + self.feed_forward(normalized) + x


def build_stack(arrangement, format="onnx", *, named=True, layer_count=2, **inputs):
    """Return a model of `layer_count` layers, each made by the method `apply_<arrangement>`, and a final norm."""
    layers = Layers(named=named)

    def apply_layers(x, *others):
        for index in range(layer_count):
            with layers.scope(f"layers.{index}"):
                x = getattr(layers, f"apply_{arrangement}")(x, *others)
        return layers.normalize(x, "final_norm")

    return build(apply_layers, format, x=SHAPE, **inputs)
