"""The flow's schedule, and guidance."""

from typing import Any

import torch
from torch import Tensor


def times(params: Any) -> list[float]:
    """From 1 to 0, in float32, since a time that falls on an end of `cfg_interval` is compared with
    it.
    """
    even = torch.linspace(1, 0, params.steps + 1)
    shift = params.timestep_shift
    return list((shift * even / (1 + (shift - 1) * even)).tolist())


def branches_at(params: Any, time: float) -> tuple[str, ...]:
    low, high = torch.tensor(params.cfg_interval).tolist()
    if not (low < time <= high and params.cfg_text_scale > 1):
        return ("main",)
    return ("main", "cfg_text", "cfg_img") if params.cfg_img_scale > 1 else ("main", "cfg_text")


def guided(
    params: Any, main: Tensor, without_text: Tensor | None, without_images: Tensor | None
) -> Tensor:
    """Each is a velocity, [tokens, 64]."""

    def away_from(other: Tensor | None, velocity: Tensor, scale: float) -> Tensor:
        return velocity if other is None else other + scale * (velocity - other)

    def no_faster_than_main(velocity: Tensor) -> Tensor:
        axes = (0, 1) if params.cfg_renorm_type == "global" else (1,)
        ratio = main.norm(dim=axes, keepdim=True) / (velocity.norm(dim=axes, keepdim=True) + 1e-8)
        return velocity * ratio.clamp(params.cfg_renorm_min, 1)

    if without_text is None:
        return main
    velocity = away_from(without_text, main, params.cfg_text_scale)
    if params.cfg_renorm_type == "text_channel":
        return away_from(without_images, no_faster_than_main(velocity), params.cfg_img_scale)
    return no_faster_than_main(away_from(without_images, velocity, params.cfg_img_scale))
