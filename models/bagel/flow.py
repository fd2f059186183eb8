"""The flow's schedule, and guidance."""

import torch
from torch import Tensor

from .params import DrawParams


def times(params: DrawParams) -> list[float]:
    """Returns the schedule, from 1 to 0.

    It is in float32, as `branches_at` is, since a time may fall on an end of `cfg_interval`.
    """
    even = torch.linspace(1, 0, params.steps + 1)
    shift = params.timestep_shift
    return list((shift * even / (1 + (shift - 1) * even)).tolist())


def branches_at(params: DrawParams, time: float) -> tuple[str, ...]:
    """Returns the branches of classifier-free guidance that run at this time."""
    low, high = torch.tensor(params.cfg_interval).tolist()
    if not (low < time <= high and params.cfg_text_scale > 1):
        return ("main",)
    return ("main", "cfg_text", "cfg_img") if params.cfg_img_scale > 1 else ("main", "cfg_text")


def guided(
    params: DrawParams, main: Tensor, without_text: Tensor | None, without_images: Tensor | None
) -> Tensor:
    """Combines the branches' velocities, each [tokens, 64], by classifier-free guidance."""

    def extrapolate_from(other: Tensor | None, velocity: Tensor, scale: float) -> Tensor:
        return velocity if other is None else other + scale * (velocity - other)

    def renormalise(velocity: Tensor) -> Tensor:
        """Scales a velocity down to the norm of the main branch's."""
        axes = (0, 1) if params.cfg_renorm_type == "global" else (1,)
        ratio = main.norm(dim=axes, keepdim=True) / (velocity.norm(dim=axes, keepdim=True) + 1e-8)
        return velocity * ratio.clamp(params.cfg_renorm_min, 1)

    if without_text is None:
        return main
    velocity = extrapolate_from(without_text, main, params.cfg_text_scale)
    if params.cfg_renorm_type == "text_channel":
        return extrapolate_from(without_images, renormalise(velocity), params.cfg_img_scale)
    return renormalise(extrapolate_from(without_images, velocity, params.cfg_img_scale))
