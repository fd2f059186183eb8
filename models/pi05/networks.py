"""The vision encoder, the Gemma that reads the prefix, and the smaller one that is the action
expert.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from streamflow.checkpoints import Weights
from streamflow.engines import TokenStep
from streamflow.layers import (
    Attention,
    DecoderConfig,
    Embedding,
    Linear,
    Rotary,
    rope_frequencies,
    tanh_gelu,
)

from ..common.siglip import SiglipLayers
from .checkpoint import EXPERT, Config, Gemma

A_PATCH = -1
_EPS = 1e-6
_THETA = 10_000
_NORMS = ("input_layernorm", "post_attention_layernorm")


class Vision:
    def __init__(self, weights: Weights, config: Config) -> None:
        sizes = config.vision
        own = weights.under("paligemma.model.vision_tower.vision_model")
        self._dtype = weights.dtype
        width = sizes.hidden_size
        self._patch = sizes.patch_size
        exact = own.under("embeddings").in_float32()
        kernel = exact.take("patch_embedding.weight", width, 3, self._patch, self._patch)
        self._embed = Linear(kernel.flatten(1), exact.take("patch_embedding.bias", width))
        self._places = exact.take(
            "position_embedding.weight", (sizes.image_size // self._patch) ** 2, width
        )
        self._layers = SiglipLayers(own, sizes, sizes.num_hidden_layers)
        outputs = {"paligemma.model.multi_modal_projector.linear": config.prefix.width}
        self._project = Linear.load(weights, width, outputs, bias=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        """[batch, 3, height, width], from -1 to 1."""
        patches = (
            pixels.unflatten(3, (-1, self._patch))
            .unflatten(2, (-1, self._patch))
            .permute(0, 2, 4, 1, 3, 5)
        )
        return self._project(
            self._layers(
                (self._embed(patches.flatten(3).flatten(1, 2)) + self._places).to(self._dtype)
            )
        )


class _Layer:
    """Without its norms, which differ between the two Gemmas."""

    def __init__(self, weights: Weights, sizes: Gemma) -> None:
        config = DecoderConfig(
            layers=sizes.layers,
            width=sizes.width,
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_size=sizes.head_size,
            mlp_width=sizes.inner,
            norm_eps=_EPS,
        )
        self._attention = Attention(weights.under("self_attn"), config)
        self.output = self._attention.output
        projections = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), sizes.inner)
        self._gate_up = Linear.by_columns(weights, sizes.width, projections)
        self._down = Linear.by_rows(weights, sizes.inner, "mlp.down_proj", sizes.width)

    def attend(self, x: Tensor, step: TokenStep, layer: int, rotary: Rotary) -> Tensor:
        return step.attend(layer, *self._attention.project(x, rotary))

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = self._gate_up(x).chunk(2, -1)
        return self._down(tanh_gelu(gate).mul_(up))


def _normed(x: Tensor, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    unit = F.rms_norm(x.float(), x.shape[-1:], eps=_EPS)
    return (unit.mul_(gain) if shift is None else shift.addcmul(unit, gain)).to(x.dtype)


class Prefix:
    """Only its keys and values are wanted, so it stops at the last layer's."""

    def __init__(self, weights: Weights, config: Config) -> None:
        sizes = config.prefix
        own = weights.under("paligemma.model.language_model")
        self.kv_shape = sizes.kv_shape
        self._scale = math.sqrt(sizes.width)
        self._embed = Embedding(weights.under("paligemma.lm_head"), sizes.vocabulary, sizes.width)
        layers = [own.under(f"layers.{layer}") for layer in range(sizes.layers)]
        self._layers = [_Layer(layer, sizes) for layer in layers]
        self._gains = [
            [1 + layer.in_float32().take(f"{name}.weight", sizes.width) for name in _NORMS]
            for layer in layers
        ]
        own.take("norm.weight", sizes.width)
        self._frequencies = rope_frequencies(_THETA, sizes.head_size, weights.device)

    def __call__(self, step: TokenStep, ids: Tensor, patches: Tensor) -> dict[str, Tensor]:
        words = self._embed(ids.clamp(min=0)) * self._scale
        rotary = Rotary(step.positions[:, None] * self._frequencies)
        x = torch.where((ids == A_PATCH)[:, None], patches.to(words.dtype), words)
        for index, (layer, (before, after)) in enumerate(
            zip(self._layers, self._gains, strict=True)
        ):
            attended = layer.attend(_normed(x, before), step, index, rotary)
            if index < len(self._layers) - 1:
                x = layer.output(attended).add_(x)
                x = layer.mlp(_normed(x, after)).add_(x)
        return {"last": attended[step.last_rows]}  # for `streamflow verify` to compare


class Expert:
    """What its norms make of each step's time is worked out as it loads, and their weights are
    dropped.
    """

    def __init__(self, weights: Weights, config: Config, steps: int) -> None:
        sizes = config.expert
        own = weights.under(f"{EXPERT}.model")
        exact = weights.in_float32()
        self.kv_shape = sizes.kv_shape
        self._steps = steps
        self._dtype = weights.dtype
        width = sizes.width
        self._in = Linear.load(exact, config.action_width, {"action_in_proj": width}, bias=True)
        self._out = Linear.load(exact, width, {"action_out_proj": config.action_width}, bias=True)
        self._layers = [
            _Layer(own.under(f"layers.{layer}"), sizes) for layer in range(sizes.layers)
        ]
        self._frequencies = rope_frequencies(_THETA, sizes.head_size, weights.device)

        def project(x: Tensor, name: str, outputs: int) -> Tensor:
            return F.linear(
                x, exact.take(f"{name}.weight", outputs, width), exact.take(f"{name}.bias", outputs)
            )

        (shortest, longest) = config.periods
        times = 1 - torch.arange(steps, dtype=torch.float64) / steps
        periods = shortest * (longest / shortest) ** torch.linspace(
            0, 1, width // 2, dtype=torch.float64
        )
        angles = 2 * math.pi * times.float().double()[:, None] / periods
        features = torch.cat((angles.sin(), angles.cos()), 1).float().to(weights.device)
        condition = F.silu(
            project(F.silu(project(features, "time_mlp_in", width)), "time_mlp_out", width)
        )
        norms = [
            *(f"layers.{layer}.{name}" for layer in range(sizes.layers) for name in _NORMS),
            "norm",
        ]
        tables = [project(condition, f"{EXPERT}.model.{norm}.dense", 3 * width) for norm in norms]
        self._modulation = torch.stack(tables).unflatten(2, (3, width)).transpose(1, 2).contiguous()
        self._modulation[:, 0] += 1

    def __call__(self, step: TokenStep, actions: Tensor, turns: Tensor) -> dict[str, Tensor]:
        """One Euler step. `turns` has, for each row, how many came before it."""
        x = self._in(actions).to(self._dtype)
        rotary = Rotary(step.positions[:, None] * self._frequencies)
        for index, layer in enumerate(self._layers):
            gain, shift, gate = self._modulation[2 * index].index_select(1, turns)
            attended = layer.attend(_normed(x, gain, shift), step, index, rotary)
            x = x.addcmul(layer.output(attended), gate).to(self._dtype)
            gain, shift, gate = self._modulation[2 * index + 1].index_select(1, turns)
            x = x.addcmul(layer.mlp(_normed(x, gain, shift)), gate).to(self._dtype)
        gain, shift, _ = self._modulation[-1].index_select(1, turns)
        return {"actions": actions - self._out(_normed(x.float(), gain, shift)) / self._steps}
