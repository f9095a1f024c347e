"""A hint to Inductor, which otherwise repeats a cheap expression inside every loop that reads it."""

from torch import Tensor


def materialize(computed: Tensor) -> Tensor:
    """The same values, written once to contiguous memory: `as_strided` needs a real buffer.

    Only the first size may be one that is read at run time. Inductor does not honour strides that are.
    """
    computed = computed.contiguous()
    return computed.as_strided(computed.shape, computed.stride())
