import pytest
import torch

from tests.references import relative_error
from tests.triton_device import DEVICE, HALF_DTYPES
from torchchat.models.matrix import add_normed_reference
from torchchat.quantize.kernels.cuda.output_norm import add_normed


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
def test_the_kernel_agrees_with_its_twin_where_squares_pass_float16(dtype):
    torch.manual_seed(0)
    hidden, x, gains = torch.randn(3, 5, 2560, device=DEVICE).to(dtype)
    x *= torch.tensor([1000, 1, 0.01, 0, 1], device=DEVICE)[:, None]
    actual = add_normed(hidden, x, gains[0], 1e-4, 0.7)
    exact = add_normed_reference(hidden.float(), x.float(), gains[0].float(), 1e-4, 0.7)
    assert actual.dtype == dtype
    assert relative_error(actual, exact) < torch.finfo(dtype).eps
