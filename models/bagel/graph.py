"""BAGEL's tasks: which Walks a request takes."""

import dataclasses
import itertools
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from streamflow import RequestError
from streamflow.graph import Visit
from streamflow.model import Kind, MessagesKind, Model, ParsedKind, Request, Task, TextKind

from ..common.arrays import numbers
from ..common.conversation import WRITTEN, Choices, gather, items_of, read_messages
from ..common.examples import BRIEFLY, PICTURE, QUESTION
from . import flow
from .checkpoint import CHECKPOINT, FORMAT, LATENT_STRIDE, LATENT_WIDTH
from .images import MAX_IMAGES, Picture, PictureReader
from .params import DrawParams, EditParams, ReplyParams
from .trunk import EMPTY
from .walks import decode, generate, ponder, prefill_text, prefill_vae, prefill_vit

# The model was trained on these words, from ByteDance-Seed/Bagel (Apache-2.0).
_THINK_THEN_ANSWER = (
    "You should first think about the reasoning process in the mind and then provide the user "
    "with the answer. \n"
    "The reasoning process is enclosed within <think> </think> tags, i.e. "
    "<think> reasoning process here </think> "
    "answer here"
)
_THINK_THEN_DRAW = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. "
    "<think> planning process here </think> "
    "image here"
)

Segment = str | Picture
Steps = Generator[Visit, dict[str, Any], Any]


def _segments(request: Request, thinking: str) -> Generator[Visit, dict[str, Any], list[Segment]]:
    """The model knows no roles. Each run of text in a message is a segment, as is each image."""
    if request.params.tools:
        raise RequestError("This model cannot call tools.", "tools")
    prompts = {name: handle for name, handle in request.inputs.items() if name != "noise"}
    if not prompts:
        raise RequestError("Give the input 'messages' or 'text'.")
    segments: list[Segment] = [thinking] * request.params.think
    for message in (
        yield from read_messages(
            dataclasses.replace(request, inputs=prompts), lambda samples: samples
        )
    ):
        for is_text, run in itertools.groupby(
            message["content"], lambda part: isinstance(part, str)
        ):
            parts = list(run)
            segments += ["".join(parts)] if is_text else parts
    return [segment for segment in segments if segment]


def _after(context: Any, texts: list[str]) -> Steps:
    return (yield prefill_text(context=context, texts=texts))["context"] if texts else context


def _chat_task(request: Request) -> Choices:
    context = EMPTY
    texts = []
    for segment in (yield from _segments(request, _THINK_THEN_ANSWER)):
        if isinstance(segment, str):
            texts.append(segment)
        else:
            context = yield from _after(context, texts)
            texts = []
            context = (yield prefill_vit(context=context, pixels=segment.for_vit))["context"]
    yield decode(context=context, texts=texts)


def _draw_task(request: Request) -> Choices:
    params = request.params
    segments = yield from _segments(request, _THINK_THEN_DRAW)
    pictures = [segment for segment in segments if isinstance(segment, Picture)]
    if isinstance(params, EditParams) != bool(pictures):
        raise RequestError("`edit` takes one image or more, and `draw` takes none.", "messages")
    *noises, start = yield from _noises(request, pictures)
    branches = {
        branch for time in flow.times(params)[:-1] for branch in flow.branches_at(params, time)
    }

    whole = without_text = EMPTY
    for segment in segments:
        if isinstance(segment, str):
            without_text = whole
            whole = yield from _after(whole, [segment])
        else:
            whole = (yield prefill_vae(context=whole, pixels=segment.for_vae, noise=noises.pop(0)))[
                "context"
            ]
            without_text = whole = (yield prefill_vit(context=whole, pixels=segment.for_vit))[
                "context"
            ]
    without_images = whole if "cfg_img" in branches else EMPTY
    if "cfg_img" in branches and pictures:
        without_images = yield from _after(
            EMPTY, [segment for segment in segments if isinstance(segment, str)]
        )
    if params.think:
        whole = yield from _after(
            whole, ["".join((yield ponder(context=whole, texts=[]))["thought"])]
        )
    without_text = without_text if "cfg_text" in branches else EMPTY
    yield generate(
        noise=start,
        whole=whole,
        without_text=without_text,
        without_images=without_images,
        steps=params.steps,
    )


def _size(request: Request, pictures: list[Picture]) -> tuple[int, int]:
    longest = request.facts["longest_image_edge"]
    stride = LATENT_STRIDE
    usual = (
        (pictures[-1].for_vae.shape[1], pictures[-1].for_vae.shape[0])
        if pictures
        else (longest, longest)
    )
    width, height = request.params.size or usual
    if not all(0 < edge <= longest and edge % stride == 0 for edge in (width, height)):
        rule = f"Each edge must be a multiple of {stride}, from {stride} to {longest}."
        raise RequestError(f"The size {width}x{height} cannot be made. {rule}", "size")
    return width, height


def _noises(
    request: Request, pictures: list[Picture]
) -> Generator[Visit, dict[str, Any], list[Tensor]]:
    """For encoding each picture, and then the flow's start.

    Drawn on the CPU, so a seed means the same anywhere.
    """
    width, height = _size(request, pictures)
    shapes = [
        (LATENT_WIDTH // 4, len(each.for_vae) // 8, each.for_vae.shape[1] // 8) for each in pictures
    ]
    shapes.append((height // LATENT_STRIDE, width // LATENT_STRIDE, LATENT_WIDTH))
    if "noise" not in request.inputs:
        generator = torch.Generator().manual_seed(request.params.seed)
        return [torch.randn(shape, generator=generator) for shape in shapes[::-1]][::-1]
    given = yield from items_of(request, "noise")
    if [each.shape for each in given] != shapes:
        raise RequestError(f"The noise must be a list of arrays, of the shapes {shapes}.", "noise")
    return given


def _read_noise(value: Any, facts: Any) -> list[Tensor]:
    return [
        numbers(each, "The noise").float()
        for each in (value if isinstance(value, list) else [value])
    ]


PROMPTS = {"messages": MessagesKind(PictureReader), "text": TextKind()}
_TO_DRAW_FROM = {**PROMPTS, "noise": ParsedKind(_read_noise, MAX_IMAGES + 1)}
DRAWN = {
    "text": TextKind(),
    **dict.fromkeys(("progress", "preview", "image", "latent", "usage"), Kind()),
}
_EXAMPLE = {
    "messages": [{"role": "user", "content": [{"type": "image", "image": PICTURE}, QUESTION]}]
}
_A_SKETCH = {"size": (64, 48), "steps": 3}
_TO_DRAW = (gather, prefill_text, ponder, generate)

MODEL = Model(
    checkpoints={CHECKPOINT: FORMAT},
    published_bytes={
        "ByteDance-Seed/BAGEL-7B-MoT": {
            "llm": 15_231_000_000,
            "main": 13_109_000_000,
            "vit": 874_000_000,
        }
    },
    tasks={
        "chat": Task(
            choose=_chat_task,
            walks=(gather, prefill_text, prefill_vit, decode),
            params=ReplyParams,
            inputs=PROMPTS,
            outputs=WRITTEN,
            examples=[(_EXAMPLE, BRIEFLY)],
        ),
        "draw": Task(
            choose=_draw_task,
            walks=_TO_DRAW,
            params=DrawParams,
            inputs=_TO_DRAW_FROM,
            outputs=DRAWN,
            examples=[({"text": QUESTION}, _A_SKETCH)],
        ),
        "edit": Task(
            choose=_draw_task,
            walks=(*_TO_DRAW, prefill_vae, prefill_vit),
            params=EditParams,
            inputs=_TO_DRAW_FROM,
            outputs=DRAWN,
            examples=[(_EXAMPLE, _A_SKETCH)],
        ),
    },
)
