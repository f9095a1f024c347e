"""Chained kernels: on Hopper, one may start before its predecessor ends, and waits for it by itself."""

import torch

CHAINED_PREFIX = "chained_"


def chained_kernel_prefix(device: torch.device) -> str | None:
    """How the names of such kernels start, or None where the hardware cannot chain."""
    return (
        CHAINED_PREFIX
        if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        else None
    )
