"""vLLM's Qwen3.5 models over our blocks."""
