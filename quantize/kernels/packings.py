"""The packing that each device's kernels read."""

import math

import torch

from torchchat.quantize.packing import Packing

CUDA_SEGMENT = 32  # words in a block


def packing_for(device_type: str, bits: int, group_size: int) -> Packing:
    if device_type == "cuda":
        # Words as wide as a 16-bit float become tensor-core operands without moving between threads.
        return Packing(bits, torch.int16, CUDA_SEGMENT * 16 // bits)
    if bits == 8:
        return Packing(8, torch.int8, 1)
    # A block lies within one group, and its products are summed in 16 bits.
    block = math.gcd(group_size or 32, 128)
    return Packing(4, torch.int16, block) if block >= 4 else Packing(4, torch.int8, 2)
