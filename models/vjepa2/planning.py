"""The cross-entropy method, over moves in x, y and z and of the gripper.

The arm is never turned.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from streamflow import RequestError
from streamflow.model import Params

_WIDEST_GRIP = 0.75
_MIN_GRIP = 0.25


class PlanParams(Params):
    """The defaults are Meta's."""

    horizon: int = Field(2, ge=1)
    samples: int = Field(400, ge=2, le=10_000)
    elites: int = Field(10, ge=2)
    rounds: int = Field(10, ge=1, le=100)
    max_move: float = Field(0.05, gt=0, le=10)
    mean_momentum: float = Field(0.15, ge=0, le=1)
    spread_momentum: float = Field(0.15, ge=0, le=1)
    gripper_mean_momentum: float = Field(0.15, ge=0, le=1)
    gripper_spread_momentum: float = Field(0.15, ge=0, le=1)

    @model_validator(mode="after")
    def _has_enough_samples(self) -> Self:
        if self.elites > self.samples:
            raise RequestError(
                f"{self.elites} `elites` cannot be chosen from {self.samples} samples.", "elites"
            )
        return self


@dataclass(frozen=True)
class Search:
    mean: Tensor
    """[horizon, 4], as is the spread."""
    spread: Tensor
    moves: Tensor = field(default_factory=lambda: torch.zeros(0))
    """This round's, [horizon, samples, 4]."""
    energies: tuple[Tensor, ...] = ()
    """Those of each group of samples that has been rolled out."""

    @classmethod
    def start(cls, params: PlanParams) -> "Search":
        return cls(
            torch.zeros(params.horizon, 4), _per_axis(params.max_move, 1).expand(params.horizon, 4)
        )

    def sampled(self, params: PlanParams, noise: Tensor) -> "Search":
        bound = _per_axis(params.max_move, _WIDEST_GRIP)
        return replace(
            self,
            moves=(noise * self.spread[:, None] + self.mean[:, None]).clamp(-bound, bound),
            energies=(),
        )

    def refined(self, params: PlanParams, energies: Tensor) -> "Search":
        best = self.moves[:, energies.topk(params.elites, largest=False).indices]
        mean = best.mean(1).lerp(
            self.mean, _per_axis(params.mean_momentum, params.gripper_mean_momentum)
        )
        spread = best.std(1).lerp(
            self.spread, _per_axis(params.spread_momentum, params.gripper_spread_momentum)
        )
        return Search(mean, spread)

    def plan(self) -> Tensor:
        return as_actions(self.mean * (self.mean.abs() >= _per_axis(0, _MIN_GRIP)))


def as_actions(moves: Tensor) -> Tensor:
    return torch.cat((moves[..., :3], torch.zeros_like(moves[..., :3]), moves[..., 3:]), -1)


def _per_axis(arm: float, gripper: float) -> Tensor:
    return torch.tensor([arm, arm, arm, gripper], dtype=torch.float32)
