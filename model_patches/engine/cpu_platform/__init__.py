"""A platform on which vLLM's official CUDA wheel generates and serves without a GPU.

That wheel has vLLM's CPU worker and runner but none of the kernels they call. This package
supplies those in torch.
"""
