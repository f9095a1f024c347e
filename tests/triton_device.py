"""Triton kernels run on the GPU if there is one, and else in Triton's interpreter."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter computes in NumPy, which has no bfloat16.
HALF_DTYPES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]
