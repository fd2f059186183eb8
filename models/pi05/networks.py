"""The vision encoder, the Gemma that reads the prefix, and the smaller Gemma that makes actions."""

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

PATCH_ID = -1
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
        patch_count = (sizes.image_size // self._patch) ** 2
        self._places = exact.take("position_embedding.weight", patch_count, width)
        self._layers = SiglipLayers(own, sizes, sizes.num_hidden_layers)
        outputs = {"paligemma.model.multi_modal_projector.linear": config.prefix.width}
        self._project = Linear.load(weights, width, outputs, bias=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Embeds the patches of [batch, 3, height, width] pixels, which are from -1 to 1."""
        patches = pixels.unflatten(3, (-1, self._patch)).unflatten(2, (-1, self._patch))
        patches = patches.permute(0, 2, 4, 1, 3, 5)
        x = self._embed(patches.flatten(3).flatten(1, 2)) + self._places
        x = x.to(self._dtype)
        return self._project(self._layers(x))


class _Layer:
    """A Gemma layer without its norms, which differ between the two Gemmas."""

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
    """The Gemma that reads images and text.

    Only its keys and values are needed, so it stops once the last layer has stored them.
    """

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
        x = torch.where((ids == PATCH_ID)[:, None], patches.to(words.dtype), words)
        for index, layer in enumerate(self._layers):
            attention_gain, mlp_gain = self._gains[index]
            attended = layer.attend(_normed(x, attention_gain), step, index, rotary)
            if index < len(self._layers) - 1:
                x = layer.output(attended).add_(x)
                x = layer.mlp(_normed(x, mlp_gain)).add_(x)
        return {"last": attended[step.last_rows]}  # for `streamflow verify` to compare


def _time_features(config: Config, steps: int) -> Tensor:
    """Returns the sinusoidal embedding of each step's time, [steps, width]."""
    times = 1 - torch.arange(steps, dtype=torch.float64) / steps
    exponents = torch.linspace(0, 1, config.expert.width // 2, dtype=torch.float64)
    periods = config.min_period * (config.max_period / config.min_period) ** exponents
    angles = 2 * math.pi * times.float().double()[:, None] / periods
    return torch.cat((angles.sin(), angles.cos()), 1).float()


def _modulation_table(weights: Weights, config: Config, steps: int) -> Tensor:
    """Returns each adaptive norm's gain, shift and gate at each step: [norms, 3, steps, width]."""
    width = config.expert.width

    def project(x: Tensor, name: str, outputs: int) -> Tensor:
        weight = weights.take(f"{name}.weight", outputs, width)
        bias = weights.take(f"{name}.bias", outputs)
        return F.linear(x, weight, bias)

    condition = _time_features(config, steps).to(weights.device)
    condition = F.silu(project(condition, "time_mlp_in", width))
    condition = F.silu(project(condition, "time_mlp_out", width))

    norms = [f"layers.{layer}.{name}" for layer in range(config.expert.layers) for name in _NORMS]
    norms.append("norm")
    tables = [project(condition, f"{EXPERT}.model.{norm}.dense", 3 * width) for norm in norms]
    table = torch.stack(tables).unflatten(2, (3, width)).transpose(1, 2).contiguous()
    table[:, 0] += 1
    return table


class Expert:
    """The action expert, whose norms are modulated by the flow's time.

    The times are fixed, so the modulation is computed at load time and its weights are dropped.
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
        self._modulation = _modulation_table(exact, config, steps)

    def __call__(self, step: TokenStep, actions: Tensor, turns: Tensor) -> dict[str, Tensor]:
        """Takes one Euler step. `turns` has, for each row, how many steps came before this one."""
        x = self._in(actions).to(self._dtype)
        rotary = Rotary(step.positions[:, None] * self._frequencies)
        for index, layer in enumerate(self._layers):
            gain, shift, gate = self._modulation[2 * index].index_select(1, turns)
            attended = layer.attend(_normed(x, gain, shift), step, index, rotary)
            x = x.addcmul(layer.output(attended), gate).to(self._dtype)
            gain, shift, gate = self._modulation[2 * index + 1].index_select(1, turns)
            x = x.addcmul(layer.mlp(_normed(x, gain, shift)), gate).to(self._dtype)
        gain, shift, _ = self._modulation[-1].index_select(1, turns)
        velocity = self._out(_normed(x.float(), gain, shift))
        return {"actions": actions - velocity / self._steps}
