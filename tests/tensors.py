"""Random inputs in awkward layouts, and a comparison with float64 that looks at every element."""

import torch
from hypothesis import strategies as st

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
LAYOUTS = st.sampled_from(["dense", "dense", "padded", "offset", "spaced", "transposed"])

# A few roundings of each format. Sums of many terms in fp32 need more.
ROUNDING = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-17}


def laid_out(values, layout):
    """The same values as a view into a buffer that holds NaN everywhere else."""
    *outer, last = values.shape
    if layout == "dense":
        return values
    if layout == "transposed":
        order = list(reversed(range(values.dim())))
        return values.permute(order).contiguous().permute(order)
    filler = float("nan") if values.is_floating_point() else 1 << 20
    buffer = values.new_full((*outer, 2 * last + 16), filler)
    first, step = {"padded": (8, 1), "offset": (1, 1), "spaced": (0, 2)}[layout]
    return buffer[..., first : first + last * step : step].copy_(values)


class Maker:
    def __init__(self, device, dtype, layout="dense"):
        self.device, self.dtype, self.layout = device, dtype, layout
        self.generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape, scale=1.0, dtype=None):
        values = torch.randn(shape, generator=self.generator, device=self.device) * scale
        return laid_out(values.to(dtype or self.dtype), self.layout)

    def matrix(self, *shape):
        return self(*shape, scale=max(shape[-1], 1) ** -0.5)

    def ids(self, end, *shape, low=0, dtype=torch.int32):
        values = torch.randint(low, end, shape, generator=self.generator, device=self.device)
        return laid_out(values.to(dtype), self.layout)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)


def exact(value):
    """A float64 copy of a tensor, or of each one in a list."""
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(torch.float64, copy=True)
    return value


def exact_rms_norm(x, weight, eps):
    x = exact(x)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * exact(weight)


def assert_close(actual, expected, dtype=None, scale=1.0):
    """Within the rounding of `dtype`, for values whose terms are about `scale` in size."""
    rounding = ROUNDING[dtype or actual.dtype]
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=rounding, atol=rounding * scale
    )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    assert torch.equal(actual.contiguous().view(integer), expected.contiguous().view(integer))


def assert_all_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)


def is_ours(event):
    return event.device_type == torch.autograd.DeviceType.CUDA and "corex" in event.name


def kernels_of(run):
    """The names of our GPU kernels that `run` launches, in one string."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events() if is_ours(event))
