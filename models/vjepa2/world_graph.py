"""The world model's Walks and tasks."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from streamflow import RequestError
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import Kind, Model, Params, ParsedKind, Request, Task

from ..common.arrays import numbers
from ..common.conversation import Choices, gather, items_of
from ..common.examples import PICTURE
from .frames import read_views
from .planning import PlanParams
from .poses import POSE
from .world import Predictor, Viewer
from .world_networks import CHECKPOINT, MAX_FRAMES, MetaCheckpoint

encoder = Node("encoder", Viewer)
predictor = Node("predictor", Predictor)

_MAX_CANDIDATES = 256


def _roll(
    frames: Stream, poses: Stream, goal: Stream, actions: Stream, limit: Stream | None
) -> tuple[Stream, ...]:
    def step(state: Stream) -> Turn:
        state, latents, energies = predictor.step(state, actions)
        return Turn(carry=state, emit=(latents, energies))

    return tuple(
        Loop(step, limit=limit)(
            predictor.begin(encoder.encode(frames), poses, encoder.encode(goal))
        )
    )


@Walk
def encode(frames: Stream) -> dict[str, Stream]:
    return {"latents": encoder.present(encoder.encode(frames))}


@Walk
def rollout(
    frames: Stream, poses: Stream, goal: Stream, actions: Stream, limit: Stream
) -> dict[str, Stream]:
    last, latents, energies = _roll(frames, poses, goal, actions, limit)
    return {"latent": latents, "energy": energies, "taken": predictor.count(last)}


@Walk
def plan(
    frames: Stream, poses: Stream, goal: Stream, past: Stream, rounds: Stream, noise: Stream
) -> dict[str, Stream]:
    now = _roll(frames, poses, goal, past.flattened(), None)[0].repeated()

    def group(search: Stream) -> Stream:
        candidates, horizon = predictor.launch(search, now)
        return predictor.score(search, Loop(predictor.imagine, limit=horizon)(candidates))

    def each_round(search: Stream) -> Turn:
        search, groups = predictor.propose(search, now, noise.repeated())
        search, energies = predictor.refine(Loop(group, limit=groups)(search))
        return Turn(carry=search, emit=energies)

    search, energies = Loop(each_round, limit=rounds)(None)
    return dict(zip(("plan", "action"), predictor.decide(search), strict=True)) | {
        "energy": energies
    }


class RolloutParams(Params):
    horizon: int | None = Field(None, ge=1)
    latents: bool = True


def _read_poses(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    """An item for each time: [7], or [candidates, 7]."""
    poses = numbers(value, "The input")
    shape = (1,) * (3 - poses.ndim) + poses.shape
    if not (
        len(shape) == 3
        and 0 < shape[0] <= _MAX_CANDIDATES
        and 0 < shape[1] <= MAX_FRAMES
        and shape[2] == POSE
    ):
        raise RequestError(
            "Give [7], [times, 7] or [candidates, times, 7] numbers, with at most "
            f"{_MAX_CANDIDATES} candidates and "
            f"{MAX_FRAMES} times, not {list(poses.shape)}."
        )
    return [each.contiguous() for each in torch.atleast_2d(poses).unbind(-2)]


def _scene(
    request: Request, goal: list[Tensor] | None
) -> Generator[Visit, dict[str, Any], dict[str, Any]]:
    frames = yield from items_of(request, "frames")
    states = yield from items_of(request, "states")
    if len({state.shape for state in states}) > 1:
        raise RequestError("All states must be for the same number of candidates.", "states")
    if len(frames) + (request.params.horizon or 1) - 1 > MAX_FRAMES:
        raise RequestError(
            f"The frames and the horizon may add up to at most {MAX_FRAMES + 1}.", "horizon"
        )
    goal = yield from items_of(request, "goal", goal)
    return {
        "frames": frames,
        "poses": torch.stack(states).view(len(states), -1, POSE),
        "goal": goal,
    }


def _encode_task(request: Request) -> Choices:
    yield encode(frames=(yield from items_of(request, "frames")))


def _rollout_task(request: Request) -> Choices:
    scene = yield from _scene(request, [])
    horizon = request.params.horizon
    needed = len(scene["frames"]) - 1 + (horizon or 1)
    (taken,) = (yield rollout(**scene, actions=request.input("actions"), limit=horizon and needed))[
        "taken"
    ]
    if taken < needed:
        raise RequestError(
            f"That needs {needed} actions, one after each frame, and there are {taken}.", "actions"
        )


def _plan_task(request: Request) -> Choices:
    params = request.params
    scene = yield from _scene(request, None)
    past = yield from items_of(request, "actions", [])
    count = len(scene["frames"])
    if len(past) != count - 1 or any(action.ndim > 1 for action in past):
        raise RequestError(
            f"Give as `actions` the {count - 1} that were taken between the frames.", "actions"
        )
    if len(scene["poses"]) > count or scene["poses"].shape[1] > 1:
        raise RequestError("Give as `states` the first frame's, or each frame's.", "states")
    (noise,) = yield from items_of(request, "noise", [None])
    if noise is not None and noise.shape != (
        shape := (params.rounds, params.horizon, params.samples, 4)
    ):
        raise RequestError(f"The noise must have the shape {list(shape)}.", "noise")
    yield plan(**scene, past=past, rounds=params.rounds, noise=noise)


VIEWS = ParsedKind(read_views, MAX_FRAMES)
POSES = ParsedKind(_read_poses, MAX_FRAMES)
_INPUTS = {"frames": VIEWS, "states": POSES, "actions": POSES, "goal": ParsedKind(read_views)}
_EXAMPLE = {"frames": PICTURE, "goal": PICTURE, "states": np.full(POSE, 0.3)}

MODEL = Model(
    checkpoints={CHECKPOINT: MetaCheckpoint()},
    tasks={
        "encode": Task(
            choose=_encode_task,
            walks=(gather, encode),
            inputs={"frames": VIEWS},
            outputs={"latents": Kind()},
        ),
        "rollout": Task(
            choose=_rollout_task,
            walks=(gather, rollout),
            params=RolloutParams,
            inputs=_INPUTS,
            outputs={"latent": Kind(), "energy": Kind()},
            examples=[(_EXAMPLE | {"actions": np.full((3, POSE), 0.01)}, {})],
        ),
        "plan": Task(
            choose=_plan_task,
            walks=(gather, plan),
            params=PlanParams,
            inputs=_INPUTS
            | {"noise": ParsedKind(lambda value, facts: [numbers(value, "The noise").float()])},
            outputs={"plan": Kind(), "action": Kind(), "energy": Kind()},
            examples=[(_EXAMPLE, {"samples": 4, "elites": 2, "rounds": 2})],
        ),
    },
)
