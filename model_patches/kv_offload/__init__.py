"""vLLM's KV offloading to host memory, with `corex_block_major_kv_transfer` as its copy."""
