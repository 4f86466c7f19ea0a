"""Refines a GPTQ result against the full Hessian (`gram`): least-squares scales, and coordinate descent on codes."""

import torch
from torch import Tensor

from snugfit.quant.rtn import storable
from snugfit.spec.scheme import CHUNK_COLS, Scheme


def refit_scales(
    weight: Tensor, steps: Tensor, scales: Tensor, gram: Tensor, group_cols: int, scheme: Scheme
) -> Tensor:
    """Each row's least-squares scales, [rows, groups], for its `steps`: codes minus zero-points, [rows, cols]."""
    member = torch.arange(len(gram), device=gram.device)[:, None] // group_cols
    member = (member == torch.arange(scales.shape[1], device=gram.device)).float()  # [cols, groups]
    pairs = zip(steps.split(group_cols, 1), gram.split(group_cols), strict=True)
    normal = torch.stack([(own @ lines).mul_(steps) @ member for own, lines in pairs], 1).cpu()
    target = ((weight @ gram).mul_(steps) @ member).cpu()
    # A slight pull towards the old scales settles groups whose steps are all zero.
    pull = 1e-6 * normal.diagonal(dim1=1, dim2=2) + 1e-20
    fitted = torch.linalg.solve_ex(normal + pull.diag_embed(), target + pull * scales.cpu())[0].to(scales.device)
    return storable(torch.where((fitted > 0).all(1, keepdim=True), fitted, scales), scheme)


def descend(weight: Tensor, steps: Tensor, scales: Tensor, zeros: Tensor, gram: Tensor, max_code: int) -> None:
    """Coordinate descent: gives each column its best steps, the others fixed. All but `gram` are [cols, rows]."""
    errors = steps * scales - weight
    for start in range(0, len(gram), CHUNK_COLS):
        block = slice(start, start + CHUNK_COLS)
        shares = gram[block] / gram.diagonal()[block, None]
        excess, moved = shares @ errors, torch.zeros_like(errors[block])
        bounds = -zeros[block], max_code - zeros[block]
        for over, move, step, size, low, high, near in zip(
            excess, moved, steps[block], scales[block], *bounds, shares[:, block], strict=True
        ):
            new = torch.addcdiv(step, over.addmv_(moved.T, near), size, value=-1).round_().clamp_(low, high)
            torch.mul(new - step, size, out=move)
            step.copy_(new)
        errors[block] += moved
