"""The packing that each device's kernels read."""

import torch

from torchchat.quantize.packing import Packing

CUDA_BLOCK = 128


def packing_for(device_type: str, bits: int, group_size: int) -> Packing:
    if device_type == "cuda":
        # Words as wide as a 16-bit float become tensor-core operands without moving between threads.
        return Packing(bits, torch.int16, CUDA_BLOCK)
    return Packing(8, torch.int8, 1) if bits == 8 else Packing(4, torch.int8, 32)
