"""The vLLM side of corex-ops: flags, blocks, the model override and the commands."""
