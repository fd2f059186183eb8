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

_MAX_GRIP = 0.75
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
    """The state of the search: a Gaussian over moves, and the current round's samples from it."""

    mean: Tensor
    """[horizon, 4], as is the spread."""
    spread: Tensor
    moves: Tensor = field(default_factory=lambda: torch.zeros(0))
    """This round's samples, [horizon, samples, 4]."""
    energies: tuple[Tensor, ...] = ()
    """The energies of each group of samples that has been rolled out."""

    @classmethod
    def start(cls, params: PlanParams) -> "Search":
        mean = torch.zeros(params.horizon, 4)
        spread = _per_axis(params.max_move, 1).expand(params.horizon, 4)
        return cls(mean, spread)

    def sampled(self, params: PlanParams, noise: Tensor) -> "Search":
        bound = _per_axis(params.max_move, _MAX_GRIP)
        moves = noise * self.spread[:, None] + self.mean[:, None]
        return replace(self, moves=moves.clamp(-bound, bound), energies=())

    def refined(self, params: PlanParams, energies: Tensor) -> "Search":
        best = self.moves[:, energies.topk(params.elites, largest=False).indices]
        mean_momentum = _per_axis(params.mean_momentum, params.gripper_mean_momentum)
        spread_momentum = _per_axis(params.spread_momentum, params.gripper_spread_momentum)
        mean = best.mean(1).lerp(self.mean, mean_momentum)
        spread = best.std(1).lerp(self.spread, spread_momentum)
        return Search(mean, spread)

    def plan(self) -> Tensor:
        """Returns the mean as actions, without the gripper's small moves."""
        kept = self.mean.abs() >= _per_axis(0, _MIN_GRIP)
        return as_actions(self.mean * kept)


def as_actions(moves: Tensor) -> Tensor:
    return torch.cat((moves[..., :3], torch.zeros_like(moves[..., :3]), moves[..., 3:]), -1)


def _per_axis(arm: float, gripper: float) -> Tensor:
    return torch.tensor([arm, arm, arm, gripper], dtype=torch.float32)
