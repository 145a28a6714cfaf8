"""Inference artifacts: writing and opening them, and their StableHLO and ONNX forms."""
