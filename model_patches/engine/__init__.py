"""All that imports vLLM, the commands aside. `patches` lists what we replace in it."""
