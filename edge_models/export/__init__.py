"""ONNX export, int8 quantization and the cache of built artifacts."""
