"""The heavy libraries, imported on first use, so that listing the cases is quick."""

import importlib
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # its rewrites run some LayerNorms with the wrong epsilon
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


class Lazy:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)


keras = Lazy("keras")
tf_keras = Lazy("tf_keras")
tf = Lazy("tensorflow.compat.v1")
freezing = Lazy("tensorflow.python.framework.convert_to_constants")
ort = Lazy("onnxruntime")
