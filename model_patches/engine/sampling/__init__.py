"""vLLM's sampler and rejection sampler, on `corex_ops.sample`."""
