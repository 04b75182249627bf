"""vLLM's Qwen3.5 MoE model over our blocks."""
