"""Exports to Darknet and ONNX."""
