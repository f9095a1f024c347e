"""The packing that each device's kernels read."""

import math

import torch

from torchchat.quantize.packing import Packing


def packing_for(device_type: str, bits: int, group_size: int) -> Packing:
    if device_type == "cuda":
        # Words as wide as a 16-bit float become tensor-core operands without moving between threads.
        # A block is one of the kernels' segments, of 32 words.
        return Packing(bits, torch.int16, 32 * 16 // bits)
    if bits == 8:
        return Packing(8, torch.int8, 1)
    # A block lies within one group, and its products are summed in 16 bits.
    block = math.gcd(group_size or 32, 128)
    return Packing(4, torch.int16, block) if block >= 4 else Packing(4, torch.int8, 2)
