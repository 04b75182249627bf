"""Quantized checkpoints. Only `admission`, `methods` and `vllm_config` import vLLM."""
