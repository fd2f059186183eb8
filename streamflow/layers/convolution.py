"""Convolutions over time."""

import torch
from torch import Tensor
from torch.nn import functional as F


class Conv1d:
    """[batch, time, channels] in and out, with the weight laid out as torch.nn.Conv1d or ConvTranspose1d has it.

    It runs as a channels-last 2-D convolution of height 1, which CPUs do several times faster than the 1-D form.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        transposed: bool = False,
    ) -> None:
        self._weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        self._bias = bias
        self.kernel, self.stride, self.padding, self.dilation = weight.shape[2], stride, padding, dilation
        self._convolve = F.conv_transpose2d if transposed else F.conv2d
        self._groups = groups

    def __call__(self, x: Tensor) -> Tensor:
        image = self._convolve(
            x.contiguous()[:, None].permute(0, 3, 1, 2),
            self._weight,
            self._bias,
            stride=(1, self.stride),
            padding=(0, self.padding),
            dilation=(1, self.dilation),
            groups=self._groups,
        )
        return image.squeeze(2).transpose(1, 2)
