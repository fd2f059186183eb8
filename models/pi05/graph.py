"""pi0.5's nodes, Walks and tasks."""

from collections.abc import Generator, Mapping
from typing import Any

import torch
from torch import Tensor

from streamflow import RequestError
from streamflow.graph import Loop, Node, Stream, Visit, Walk
from streamflow.model import Kind, Model, ParsedKind, Request, Task

from ..common.arrays import numbers
from ..common.conversation import Choices, gather, items_of
from .checkpoint import CHECKPOINT, FORMAT
from .nodes import Expert, Prefix, Vision
from .observations import read_observation
from .robot import Robot

robot = Node("robot", Robot)
vision = Node("vision", Vision)
prefix = Node("prefix", Prefix)
expert = Node("expert", Expert)

_MAX_CAMERAS = 8
_MAX_TOKENS = 1024


def _actions(cameras: Stream, tokens: Stream, noise: Stream, steps: Stream) -> Stream:
    actions, _ = Loop(expert.denoise, limit=steps)(noise, prefix.read(vision.see(cameras), tokens))
    delivered: Stream = expert.deliver(actions)
    return delivered


@Walk
def act(cameras: Stream, prompt: Stream, noise: Stream, steps: Stream) -> dict[str, Stream]:
    return {"normalised": _actions(cameras, robot.tokenize(prompt), noise, steps)}


@Walk
def sample(cameras: Stream, tokens: Stream, noise: Stream, steps: Stream) -> dict[str, Stream]:
    return {"actions": _actions(cameras, tokens, noise, steps)}


def _flow(request: Request) -> Generator[Visit, dict[str, Any], dict[str, Any]]:
    drawn = torch.randn(
        request.facts["noise_shape"], generator=torch.Generator().manual_seed(request.params.seed)
    )
    return {
        "noise": (yield from items_of(request, "noise", [drawn]))[0],
        "steps": request.facts["flow_steps"],
    }


def _act_task(request: Request) -> Choices:
    (observation,), flow = (
        (yield from items_of(request, "observation")),
        (yield from _flow(request)),
    )
    (actions,) = (yield act(cameras=observation.cameras, prompt=observation.prompt, **flow))[
        "normalised"
    ]
    request.emit("actions", observation.for_robot(actions))


def _sample_task(request: Request) -> Choices:
    (cameras,), (tokens,) = (
        (yield from items_of(request, "pixels")),
        (yield from items_of(request, "tokens")),
    )
    yield sample(cameras=cameras, tokens=tokens, **(yield from _flow(request)))


def _read_pixels(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    cameras = numbers(value, "The input").float()
    size = facts["image_size"]
    if cameras.shape[1:] != (3, size, size) or not 0 < len(cameras) <= _MAX_CAMERAS:
        raise RequestError(
            f"Give [1 to {_MAX_CAMERAS} cameras, 3, {size}, {size}] numbers, not "
            f"{list(cameras.shape)}."
        )
    return [cameras]


def _read_tokens(value: Any, facts: Mapping[str, Any]) -> list[list[int]]:
    tokens = numbers(value, "A token")
    if not (
        tokens.ndim == 1
        and 0 < len(tokens) <= _MAX_TOKENS
        and (tokens == tokens.round().clamp(0, 2**31)).all()
    ):
        raise RequestError(f"Give a list of 1 to {_MAX_TOKENS} token ids.")
    return [tokens.long().tolist()]


def _read_noise(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    if list((noise := numbers(value, "The noise")).shape) != facts["noise_shape"]:
        raise RequestError(f"The noise must have the shape {facts['noise_shape']}.")
    return [noise.float()]


def _example(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "pixels": torch.rand(2, 3, facts["image_size"], facts["image_size"]).numpy(),
        "tokens": [2, 3, 5, 7],
    }


NOISE = ParsedKind(_read_noise)

MODEL = Model(
    checkpoints={CHECKPOINT: FORMAT},
    tasks={
        "act": Task(
            choose=_act_task,
            walks=(gather, act),
            inputs={"observation": ParsedKind(read_observation), "noise": NOISE},
            outputs={"actions": Kind()},
        ),
        "sample": Task(
            choose=_sample_task,
            walks=(gather, sample),
            inputs={
                "pixels": ParsedKind(_read_pixels),
                "tokens": ParsedKind(_read_tokens),
                "noise": NOISE,
            },
            outputs={"actions": Kind()},
            examples=[(_example, {})],
        ),
    },
)
