"""TensorFlow to ONNX with the layers intact: load, freeze, fuse, let tf2onnx convert the rest, lower, validate."""
