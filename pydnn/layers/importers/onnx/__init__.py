"""What `from_onnx` is made of. Needs the onnx package."""
