"""Holds a checkpoint's tensors against its config, whatever their format and file type."""
