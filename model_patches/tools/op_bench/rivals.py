"""What the sweep covers, and vLLM's kernels for each job. The command line reads this too."""

SIZES = "4B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"
FORMATS = "plain", "fp8", "fp8_rows", "int4", "nvfp4"
RANKS = 1, 2, 4
JOBS = "gdn_in", "qkv", "out", "mlp", "moe"
OURS = "corex"

# vLLM's backends for quantized projections, which include the shared expert, and for experts.
BACKENDS = {
    "cublas": ("auto", "auto"),
    "cutlass": ("cutlass", "auto"),
    "machete": ("machete", "auto"),
    "marlin": ("marlin", "marlin"),
    "triton": ("cutlass", "triton"),
    "deep_gemm": ("deep_gemm", "deep_gemm"),
    "humming": ("humming", "humming"),
    "flashinfer": ("flashinfer_cutlass", "flashinfer_cutedsl"),
    "auto": ("auto", "auto"),  # For FP8 experts stock mixes the backends above.
}
SLOW_TO_START = "deep_gemm", "humming", "flashinfer", "auto"  # They compile for each shape.
_FOR_PROJECTIONS = {
    "plain": ("cublas",),
    "fp8": ("cutlass", "marlin", "deep_gemm", "humming", "flashinfer"),
    "fp8_rows": ("cutlass", "marlin", "humming"),
    "int4": ("machete", "marlin", "humming"),
    "nvfp4": ("marlin", "humming"),
}
_FOR_EXPERTS = {
    "plain": ("triton", "flashinfer"),
    "fp8": ("triton", "marlin", "deep_gemm", "humming", "auto"),
    "fp8_rows": ("triton", "marlin", "humming"),
    "int4": ("marlin", "humming"),
    "nvfp4": ("marlin", "humming"),
}


def takes(kernel: str, job: str, weights: str, device_type: str) -> bool:
    """vLLM's official wheel has no CPU kernels."""
    table = _FOR_EXPERTS if job == "moe" else _FOR_PROJECTIONS
    return kernel == OURS or (device_type == "cuda" and kernel in table[weights])
