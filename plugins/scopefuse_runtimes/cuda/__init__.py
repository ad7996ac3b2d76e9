"""The forms that onnxruntime's CUDA provider runs fastest."""
