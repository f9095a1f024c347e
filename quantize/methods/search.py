"""Searches each group's scale and zero for the least error, weighted by what each column is multiplied by."""

import itertools

import torch
from torch import Tensor

from torchchat.quantize.methods.rounding import Grid, code_range, spanning_grid

# How far, in steps, a group's extremes may lie beyond the codes in the grids that the search starts from.
_OVERHANGS = (0.0, 0.6)
_SYMMETRIC_OVERHANGS = (-0.6, -0.3, 0.0, 0.3, 0.6, 0.9)
_LEAST_SHARE = 1e-4  # of a group's greatest importance: a fit to one column alone would be ill-conditioned


def search_grid(groups: Tensor, importance: Tensor, bits: int, symmetric: bool) -> Grid:
    """For float32 `[rows, groups, group_size]`, with `importance` `[groups, group_size]`."""
    shares = (importance / importance.amax(-1, keepdim=True)).nan_to_num(1).clamp(min=_LEAST_SHARE)
    shares = shares / shares.sum(-1, keepdim=True)
    best = spanning_grid(groups, bits, symmetric)
    least = torch.full_like(best.scales, torch.inf, dtype=torch.float32)
    for start in [*_starts(best, bits), None]:  # The last start is the best so far.
        fitted, error = _fit(groups, shares, start or best, bits)
        better = error < least
        least = torch.where(better, error, least)
        best = Grid(
            fitted.scales.where(better, best.scales),
            None if fitted.zeros is None or best.zeros is None else fitted.zeros.where(better, best.zeros),
        )
    return best


def _starts(spanning: Grid, bits: int) -> list[Grid]:
    lowest, highest = code_range(bits)
    scales, span = spanning.scales.float(), highest - lowest
    if spanning.zeros is None:
        return [Grid(scales / (1 + overhang / highest), None) for overhang in _SYMMETRIC_OVERHANGS]
    starts = []
    for below, above in itertools.product(_OVERHANGS, repeat=2):
        stretch = 1 + (below + above) / span
        starts.append(Grid(scales / stretch, (spanning.zeros.float() - lowest) * stretch + lowest - below))
    return starts


def _fit(groups: Tensor, shares: Tensor, start: Grid, bits: int) -> tuple[Grid, Tensor]:
    """The grid that best fits the codes which `start` gives, by least squares, and its error.

    The error is infinite where that grid cannot be stored.
    """
    lowest, highest = code_range(bits)
    scales = start.scales.float()
    steps = start.steps(groups)
    codes = steps.round().clamp_(lowest, highest)
    misses = steps.sub_(codes)
    shared_codes, shared_misses = codes * shares, misses * shares
    if start.zeros is None:
        mean_code = mean_miss = torch.zeros_like(scales)
    else:
        mean_code, mean_miss = _total(shared_codes), _total(shared_misses)
    covariance = _total(shared_codes * misses) - mean_code * mean_miss
    variance = _total(shared_codes.mul_(codes)) - mean_code.square()
    slope = covariance / variance
    if start.zeros is None:  # Else one important weight near zero could pull the largest many steps out.
        slope = slope.clamp(-0.5 / highest, 0.5 / highest)
    unfitted = _total(shared_misses.mul_(misses)) - mean_miss.square()
    error = (unfitted + slope * (slope * variance - 2 * covariance)) * scales.square()

    fitted_scales, zeros = (scales * (1 + slope)).half(), None
    storable = (fitted_scales >= torch.finfo(torch.float16).tiny) & fitted_scales.isfinite()
    if start.zeros is not None:
        zeros = ((start.zeros - mean_miss + slope * mean_code) / (1 + slope)).half()
        storable &= zeros.abs() <= highest + 2  # kernels sum in 16 bits, with little room for more
    return Grid(fitted_scales, zeros), torch.where(storable, error, torch.inf)


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)
