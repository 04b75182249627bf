"""Runs one model on the plugin, on stock vLLM or on transformers, for commands and tests."""
