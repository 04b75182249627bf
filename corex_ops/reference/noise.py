"""Randomness as a function of seed, position and token: MurmurHash3 of their four words."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _rotated(x: Tensor, by: int) -> Tensor:
    return (x << by | x >> 32 - by) & _WORD


def _uniform(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    state = torch.zeros_like(seed)
    for word in seed, seed >> 32, position, token:
        mixed = _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        state = _rotated(state ^ mixed, 13) * 5 + 0xE6546B64 & _WORD
    state = state ^ 16
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor & _WORD
    return (state.double() + 0.5) / 2**32


def gumbel(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    return -(-(-_uniform(seed, position, token)).log1p()).log()


def chance(seed: Tensor, position: Tensor) -> Tensor:
    """Uniform, and independent of every token's noise."""
    return _uniform(seed, position, torch.full_like(seed, _WORD))
