"""The parts of VITS that work on frames: the flow and the HiFi-GAN decoder.

Both are convolutional, so a window with `reach` frames of context on each side gives the same
result as the whole. Tensors are [batch, time, channels]. Masking each convolution's input makes
padding act as the signal's end.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from streamflow.layers import Conv1d, padded_leaky_relu, sigmoid

from .piper_voice import VoiceWeights, add_speaker

_SLOPE = 0.1
_LAST_SLOPE = 0.01


class _Coupling:
    """Shifts half the channels by a WaveNet of the other half."""

    def __init__(self, weights: VoiceWeights, name: str) -> None:
        self._pre = weights.convolution(f"{name}.pre")
        self._post = weights.convolution(f"{name}.post")
        layers = weights.count(f"{name}.enc.in_layers.{{}}")
        self.gates = [weights.convolution(f"{name}.enc.in_layers.{layer}") for layer in layers]
        self._outputs = [
            weights.convolution(f"{name}.enc.res_skip_layers.{layer}") for layer in layers
        ]
        speakers = weights.speaker_table(f"{name}.enc.cond_layer")
        self._speakers: Sequence[Tensor | None] = [None] * len(layers)
        if speakers is not None:
            self._speakers = speakers.chunk(len(layers), -1)

    def __call__(self, z: Tensor, mask: Tensor, speaker: Tensor) -> Tensor:
        fixed, moved = z.flip(-1).chunk(2, -1)
        x = self._pre(fixed.to(mask.dtype))
        skips = torch.zeros_like(x)
        for gate, output, speakers in zip(self.gates, self._outputs, self._speakers, strict=True):
            signal, gating = add_speaker(gate(x * mask), speakers, speaker).chunk(2, -1)
            *residual, skip = output(signal.tanh() * sigmoid(gating)).split(x.shape[-1], -1)
            if residual:  # the last layer has none
                x = x + residual[0]
            skips += skip
        return torch.cat((fixed, moved - self._post(skips)), -1)


class Flow:
    """Inverts VITS's normalising flow, from samples of the prior to the vocoder's input."""

    def __init__(self, weights: VoiceWeights, dtype: torch.dtype) -> None:
        self._dtype = dtype
        flows = reversed(weights.count("flow.flows.{}.pre", step=2))
        self._couplings = [_Coupling(weights, f"flow.flows.{flow}") for flow in flows]
        self.reach = sum(gate.padding for coupling in self._couplings for gate in coupling.gates)

    def __call__(self, z: Tensor, real: Tensor, speaker: Tensor) -> Tensor:
        mask = real[..., None].to(self._dtype)
        for coupling in self._couplings:
            z = coupling(z, mask, speaker)
        return z


def _reach(convolution: Conv1d) -> int:
    return convolution.kernel // 2 * convolution.dilation


class _ResidualBlock:
    """Each residual branch has one convolution, or two in high-quality voices."""

    def __init__(self, weights: VoiceWeights, name: str) -> None:
        kinds = ("convs",) if f"{name}.convs.0" in weights else ("convs1", "convs2")
        branches = weights.count(f"{name}.{kinds[0]}.{{}}")
        self._branches = [
            [weights.convolution(f"{name}.{kind}.{branch}", 0) for kind in kinds]
            for branch in branches
        ]
        self.reach = sum(_reach(convolution) for branch in self._branches for convolution in branch)

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        for branch in self._branches:
            change = x
            for convolution in branch:
                change = convolution(padded_leaky_relu(change, mask, _SLOPE, _reach(convolution)))
            x = change.add_(x)
        return x


class Vocoder:
    """The HiFi-GAN decoder, which turns each frame into `hop` samples."""

    def __init__(self, weights: VoiceWeights, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pre = weights.convolution("dec.conv_pre")
        self._post = weights.convolution("dec.conv_post")
        self._speakers = weights.speaker_table("dec.cond")
        upsamplers = [
            weights.convolution(f"dec.ups.{stage}") for stage in weights.count("dec.ups.{}")
        ]
        indices = weights.count("dec.resblocks.{}.convs.0")
        if not indices:
            indices = weights.count("dec.resblocks.{}.convs1.0")
        blocks = [_ResidualBlock(weights, f"dec.resblocks.{index}") for index in indices]
        per_stage = len(blocks) // len(upsamplers)
        self._stages: list[tuple[Conv1d, list[_ResidualBlock]]] = [
            (upsampler, blocks[stage * per_stage : (stage + 1) * per_stage])
            for stage, upsampler in enumerate(upsamplers)
        ]

        self.hop = 1
        reach = self._post.padding
        for upsampler, stage_blocks in reversed(self._stages):
            reach += max(block.reach for block in stage_blocks)
            reach = (reach + upsampler.kernel - 1 - upsampler.padding) // upsampler.stride
            self.hop *= upsampler.stride
        self.reach = reach + self._pre.padding

    def __call__(self, z: Tensor, real: Tensor, speaker: Tensor) -> Tensor:
        """[batch, frames, channels] -> [batch, frames * hop]. The padding of `z` must be zero."""
        mask = real[..., None].to(self._dtype)
        x = add_speaker(self._pre(z.to(self._dtype)), self._speakers, speaker)
        for upsampler, blocks in self._stages:
            x = upsampler(padded_leaky_relu(x, mask, _SLOPE, 0))
            mask = mask.expand(-1, -1, upsampler.stride).flatten(1)[..., None]
            total = blocks[0](x, mask)
            for block in blocks[1:]:
                total += block(x, mask)
            x = total.div_(len(blocks))
        x = self._post(padded_leaky_relu(x, mask, _LAST_SLOPE, 0))
        return x.squeeze(-1).float().tanh()
