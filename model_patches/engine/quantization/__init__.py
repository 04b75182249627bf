"""Holds quantized checkpoints in vLLM's layers, in the layouts of our kernels."""
