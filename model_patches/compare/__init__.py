"""Runs one model on the plugin, on stock vLLM or on transformers, for the commands and the tests."""
