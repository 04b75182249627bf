"""Reads quantized checkpoints into our layouts."""
