"""TensorFlow and ONNX files. Protobuf stops here."""
