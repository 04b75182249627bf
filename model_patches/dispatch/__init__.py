"""Every rule on whose code runs, and the reason that the user is given. None logs or counts.

From the plugin down to one step: `versions`, `chips`, `config`, `model`, `attention`, `steps`.
Those on an engine's settings need vLLM, and are in `model_patches.engine.rules`.
"""
