"""The world model's nodes: one encodes frames, and the other rolls them forward and plans."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from streamflow import RequestError, StreamflowError
from streamflow.engines import Extended, Job, KVContext, Later, derive_seed
from streamflow.graph import op
from streamflow.model import Call, Component, EngineSettings, Memory, Setup

from .planning import Search, as_actions
from .poses import POSE, moved
from .world_networks import CHECKPOINT, MAX_FRAMES, Config, Dynamics, FrameEncoder, load_part

_PAGE_SLACK = 32


class WorldEncoder(Component):
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._size = Config(setup).frame_size
        self.engine = setup.batched_engine(load_part(setup, "encoder", FrameEncoder))

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        load_part(setup, "encoder", FrameEncoder)
        return setup.memory()

    def facts(self) -> dict[str, Any]:
        return {"frame_size": self._size, "max_frames": MAX_FRAMES}

    def warm_up(self) -> Iterator[Job]:
        yield self.engine.run(torch.zeros(self._size, self._size, 3))

    @op()
    def encode(
        self, call: Call, frames: list[Tensor]
    ) -> Generator[list[Job], list[Tensor], list[Tensor]]:
        if not frames:
            return []
        return (yield [self.engine.run(frame) for frame in frames])

    @op()
    def present(
        self, call: Call, latents: list[Tensor]
    ) -> Generator[Later[Tensor], Tensor, Tensor]:
        return (yield self.engine.fetch(torch.stack(latents)))


@dataclass(frozen=True)
class Rollout:
    """One or more candidates at the same time step. A list of one entry applies to them all."""

    seen: list[Tensor]
    """The latents of the frames that the client gave."""
    poses: Tensor
    """The poses that the client gave: [times, candidates, 7]."""
    goal: Tensor | None
    latents: list[Tensor]
    pose: Tensor
    contexts: list[KVContext | None]
    time: int = 0
    remaining_actions: Tensor | None = None
    """In planning, the actions that remain: [times, candidates, 7]."""


class PredictorSettings(EngineSettings):
    kv_cache_tokens: int = Field(32768, ge=32)
    prefill_tokens: int = Field(8256, ge=1)  # a frame of 32 candidates


class Predictor(Component):
    Settings = PredictorSettings
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = load_part(setup, "predictor", Dynamics)
        self._rows = model.rows
        self._width = Config(setup).encoder.width
        self.engine = setup.autoregressive_engine(model, model.kv_shape, row_outputs=("latents",))

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        return setup.memory(load_part(setup, "predictor", Dynamics).kv_shape)

    def warm_up(self) -> Iterator[Job]:
        latents = torch.zeros(self._rows - 2, self._width)
        yield self._extend(None, latents, torch.zeros(POSE), torch.zeros(POSE), keep=False)

    @op()
    def begin(self, call: Call, seen: list[Tensor], poses: Tensor, goals: list[Tensor]) -> Rollout:
        goal = self.engine.upload(goals[-1]) if goals else None
        return Rollout(seen, poses, goal, latents=seen[:1], pose=poses[0], contexts=[None])

    @op(outputs=3)
    def step(
        self, call: Call, rollout: Rollout, action: Tensor
    ) -> Generator[Any, Any, tuple[Rollout, Any, Any]]:
        """Returns the next rollout and, past the given frames, its latents and their energies."""
        rollout = yield from self._advance(rollout, action.view(-1, POSE), keep=True)
        if rollout.time < len(rollout.seen):
            return rollout, None, None

        count = max(len(rollout.pose), action.numel() // POSE)
        latents = torch.stack(rollout.latents).expand(count, -1, -1)
        if action.ndim <= 1 and count == 1:
            latents = latents[0]
        energies = None
        if rollout.goal is not None:
            energies = self.engine.fetch(_energies(latents, rollout.goal))
        fetched = self.engine.fetch(latents) if call.params.latents else None
        return rollout, fetched, energies

    @op()
    def count(self, call: Call, rollout: Rollout) -> int:
        return rollout.time

    @op(outputs=2)
    def propose(
        self, call: Call, search: Search | None, start: Rollout, noise: Tensor | None
    ) -> tuple[Search, int]:
        """Samples a round's moves. Returns the search, and in how many groups it is rolled out."""
        params = call.params
        if noise is None:
            generator = torch.Generator().manual_seed(derive_seed(call.seed, call.index))
            drawn = torch.randn(params.horizon, params.samples, 4, generator=generator)
        else:
            drawn = noise[call.index]
        search = search or Search.start(params)
        groups = math.ceil(params.samples / self._group_size(call, start))
        return search.sampled(params, drawn), groups

    @op(outputs=2)
    def launch(self, call: Call, search: Search, start: Rollout) -> tuple[Rollout, int]:
        """Returns the rollout of the next group of samples, and its number of steps."""
        groups = search.moves.split(self._group_size(call, start), 1)
        moves = groups[len(search.energies)]
        return replace(start, remaining_actions=as_actions(moves)), len(moves)

    @op()
    def imagine(self, call: Call, rollout: Rollout) -> Generator[Any, Any, Rollout]:
        assert rollout.remaining_actions is not None
        is_last = len(rollout.remaining_actions) == 1
        following = yield from self._advance(
            rollout, rollout.remaining_actions[0], keep=not is_last
        )
        return replace(following, remaining_actions=rollout.remaining_actions[1:])

    @op()
    def score(self, call: Call, search: Search, rollout: Rollout) -> Search:
        assert rollout.goal is not None
        energies = _energies(torch.stack(rollout.latents), rollout.goal).expand(len(rollout.pose))
        return replace(search, energies=(*search.energies, energies))

    @op(outputs=2)
    def refine(self, call: Call, search: Search) -> Generator[Any, Tensor, tuple[Search, Tensor]]:
        energies = yield self.engine.fetch(torch.cat(search.energies))
        if not energies.isfinite().all():
            raise StreamflowError("A rollout is not finite, so no plan can be trusted.")
        return search.refined(call.params, energies), energies

    @op(outputs=2)
    def decide(self, call: Call, search: Search) -> tuple[Tensor, Tensor]:
        plan = search.plan()
        return plan, plan[0]

    def _group_size(self, call: Call, start: Rollout) -> int:
        """Returns how many candidates fit in the KV cache beside the frames that they share."""
        room = self.settings.kv_cache_tokens - start.time * self._rows
        return int(max(room // (call.params.horizon * self._rows + _PAGE_SLACK), 1))

    def _advance(
        self, rollout: Rollout, actions: Tensor, keep: bool
    ) -> Generator[list[Job], list[Extended], Rollout]:
        count = max(len(actions), len(rollout.pose))
        time = rollout.time + 1
        if not {len(actions), len(rollout.pose), rollout.poses.shape[1]} <= {1, count}:
            raise RequestError(
                "All actions and states must be for the same number of candidates.", "actions"
            )
        actions = actions.expand(count, -1)
        poses = rollout.pose.expand(count, -1)

        # Candidates that have been the same so far need only one job.
        alike = (
            len(rollout.contexts) == 1
            and (actions == actions[0]).all()
            and (poses == poses[0]).all()
        )
        distinct = 1 if alike else count
        if (
            rollout.remaining_actions is None
            and distinct * time * self._rows > self.settings.kv_cache_tokens
        ):
            raise RequestError(
                f"{count} candidates of {time} frames are more than the KV cache holds.", "actions"
            )
        contexts = rollout.contexts * (distinct // len(rollout.contexts))
        latents = rollout.latents * (distinct // len(rollout.latents))
        candidates = zip(contexts, latents, actions, poses, strict=False)
        results = yield [self._extend(*candidate, keep=keep) for candidate in candidates]

        # What the client gave for this time takes the place of what was predicted.
        if time < len(rollout.seen):
            latents = [rollout.seen[time]]
        else:
            latents = [result.outputs["latents"][2:] for result in results]
        pose = rollout.poses[time] if time < len(rollout.poses) else moved(poses, actions)
        contexts = [result.context for result in results]
        return replace(rollout, latents=latents, pose=pose, contexts=contexts, time=time)

    def _extend(
        self, context: KVContext | None, latents: Tensor, action: Tensor, pose: Tensor, keep: bool
    ) -> Job:
        rows = {"latents": F.pad(latents, (0, 0, 2, 0))}
        once = {"action": action.float(), "pose": pose.float()}
        return self.engine.extend(context, rows, once=once, causal=False, keep=keep)


def _energies(latents: Tensor, goal: Tensor) -> Tensor:
    return (latents - goal).abs().mean((-2, -1))
