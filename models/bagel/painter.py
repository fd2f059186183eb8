"""The nodes that run the transformer on latent tokens: one for each branch of guidance."""

import math
import re
from collections.abc import Generator, Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from streamflow.checkpoints import Weights
from streamflow.engines import Extended, Job, TokenStep
from streamflow.graph import op
from streamflow.layers import MLP, Decoder, Embedding, Linear
from streamflow.model import Call, Component, EngineSettings, Memory, Setup

from . import flow
from .checkpoint import (
    CHECKPOINT,
    LATENT_STRIDE,
    LATENT_WIDTH,
    latent_side,
    load_part,
    tokenizer_and_markers,
)
from .trunk import EMPTY, Context, Trunk, after_image

_COPIED = re.compile(r"\b(\w+_layernorm|(?<=self_attn\.)\w+|mlp|norm)(?=\.)")
_TIME_FEATURES = 256

Canvas = dict[str, Any]
"""`latent` [rows, columns, 64], the `step` that comes next, its `time` and the `next_time`, and its
`branches`.
"""


class LatentModel:
    """Latent rows have their own copy of each layer. The markers around them take the plain one."""

    def __init__(self, weights: Weights, trunk: Trunk) -> None:
        self._trunk = trunk
        self.kv_shape = trunk.config.kv_shape
        width = trunk.config.width
        copies = weights.renamed(lambda name: _COPIED.sub(r"\1_moe_gen", name, count=1))
        self._decoder = Decoder(copies.under("language_model.model"), trunk.config)
        self._in = Linear.load(weights, LATENT_WIDTH, {"vae2llm": width}, bias=True)
        self._out = Linear.load(weights, width, {"llm2vae": LATENT_WIDTH}, bias=True)
        self._time = MLP(
            weights.under("time_embedder.mlp"), ("0", "2"), (_TIME_FEATURES, width, width), F.silu
        )
        self.side = latent_side(weights)
        self._places = Embedding(
            weights.under("latent_pos_embed"), self.side**2, width, name="pos_embed"
        )
        half = _TIME_FEATURES // 2
        self._frequencies = (-math.log(10000) * torch.arange(half) / half).exp().to(weights.device)

    @classmethod
    def of(cls, setup: Setup) -> "LatentModel":
        return setup.shared(
            "flow", lambda: load_part(setup, "flow", lambda weights: cls(weights, Trunk.of(setup)))
        )

    def __call__(
        self,
        step: TokenStep,
        latents: Tensor,
        time: Tensor,
        position: Tensor,
        columns: Tensor,
        markers: Tensor,
    ) -> dict[str, Tensor]:
        """A request's rows are a marker, its latent tokens and a marker.

        The other inputs are one for each request.
        """
        rows = torch.arange(len(latents), device=latents.device)
        trunk = self._trunk
        first_rows = F.pad(step.last_rows[:-1] + 1, (1, 0))
        request = step.owners
        token = (rows - first_rows[request] - 1).clamp(min=0)
        columns = columns[request]
        places = self._places(
            (token // columns * self.side + token % columns).clamp(max=self.side**2 - 1)
        )
        angles = time[:, None] * self._frequencies
        times = self._time(torch.cat((angles.cos(), angles.sin()), 1).to(places.dtype))
        x = self._in(latents.to(places.dtype)) + times[request] + places
        marked = torch.cat((first_rows, step.last_rows)), trunk.embed(markers.T.flatten())
        hidden = self._decoder.mixed_with(
            trunk.decoder, *marked, x, step, trunk.rotary(position[request])
        )
        return {"velocity": self._out(hidden).float()}


class PainterSettings(EngineSettings):
    kv_cache_tokens: int = Field(49152, ge=32)
    prefill_tokens: int = Field(16400, ge=1)  # four branches of the largest image


class Painter(Component):
    """Those in one partition share an engine, so their branches run as one batch."""

    Settings = PainterSettings
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = LatentModel.of(setup)
        self._longest_edge = model.side * LATENT_STRIDE
        self._markers = torch.tensor(tokenizer_and_markers(setup)[1][2:])
        self.engine = setup.autoregressive_engine(model, model.kv_shape, row_outputs=("velocity",))

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        memory = setup.memory(LatentModel.of(setup).kv_shape)
        return memory if memory.weights else Memory()  # another branch has counted what they share

    def facts(self) -> dict[str, Any]:
        return {"longest_image_edge": self._longest_edge}

    def warm_up(self) -> Iterator[Job]:
        yield self._extend(EMPTY, torch.zeros(2, 2, LATENT_WIDTH), 1.0, keep=False)

    @op()
    def absorb(
        self, call: Call, context: Context, latent: Tensor
    ) -> Generator[Job, Extended, Context]:
        extended = yield self._extend(context, latent, 0.0, keep=True)
        return after_image(context, extended.context, len(extended.outputs["velocity"]))

    @op(outputs=2)
    def begin(self, call: Call, noise: Tensor, context: Context) -> tuple[Canvas, dict[str, int]]:
        """The first canvas, and the usage."""
        assert context["entries"]
        usage = {
            "prompt_tokens": context["entries"].length,
            "image_tokens": context["image_tokens"],
        }
        return _canvas(call, self.engine.upload(noise), 0), usage | {
            "completion_tokens": noise[..., 0].numel()
        }

    @op()
    def velocity(
        self, call: Call, canvas: Canvas, context: Context, branch: str
    ) -> Generator[Job, Extended, Any]:
        """None if this step does without the branch."""
        if branch not in canvas["branches"]:
            return None
        extended = yield self._extend(
            call.state.get("here", context), canvas["latent"], canvas["time"], keep=False
        )
        # The same, but now in this engine's cache.
        call.state["here"] = {**context, "entries": extended.context}
        return extended.outputs["velocity"][1:-1]

    @op(outputs=3)
    def advance(
        self, call: Call, canvas: Canvas, own_velocity: Tensor, *others_velocities: Tensor | None
    ) -> tuple[Canvas, Any, Any]:
        """An Euler step: the next canvas, the progress, and a latent to decode if this step has a
        picture.
        """
        params = call.params
        step = canvas["step"] + 1
        latent = canvas["latent"]
        others = [each if each is None else self.engine.upload(each) for each in others_velocities]
        velocity = flow.guided(params, own_velocity, *others).view_as(latent)
        moved = latent - velocity * (canvas["time"] - canvas["next_time"])
        shown = {"latent": moved, "final": True} if step == params.steps else None
        if not shown and step in {
            params.steps * (n + 1) // (params.previews + 1) for n in range(params.previews)
        }:
            shown = {"latent": latent - velocity * canvas["time"], "final": False}
        return _canvas(call, moved, step), {"step": step, "steps": params.steps}, shown

    def _extend(self, context: Context, latent: Tensor, time: float, keep: bool) -> Job:
        once = {
            "time": time,
            "position": context["position"],
            "columns": latent.shape[1],
            "markers": self._markers,
        }
        rows = {"latents": F.pad(latent.flatten(0, 1), (0, 0, 1, 1))}
        return self.engine.extend(context["entries"], rows, once=once, causal=False, keep=keep)


def _canvas(call: Call, latent: Tensor, step: int) -> Canvas:
    time, next_time, *_ = *flow.times(call.params)[step:], 0.0
    branches = flow.branches_at(call.params, time)
    return {
        "latent": latent,
        "step": step,
        "time": time,
        "next_time": next_time,
        "branches": branches,
    }
