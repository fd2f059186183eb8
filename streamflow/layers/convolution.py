"""Convolutions over time."""

from torch import Tensor
from torch.nn import functional as F

from ..kernels.convolution import pack_convolution


class Conv1d:
    """[batch, time, channels] in and out, with the weight laid out as torch.nn.Conv1d or
    ConvTranspose1d has it.

    It runs as a channels-last 2-D convolution of height 1, which CPUs do several times faster than
    the 1-D form.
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
        self.kernel = weight.shape[2]
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self._spread = 0
        if transposed:
            if dilation != 1 or groups != 1:
                raise ValueError("A transposed convolution can have neither dilation nor groups.")
            weight = _by_phase(weight, stride)
            bias = None if bias is None else bias.repeat(stride)
            self._spread = stride
            stride = 1
            padding = weight.shape[2] - 1
        self._convolve = pack_convolution(
            weight[:, :, None], bias, stride, padding, dilation, groups
        )

    def __call__(self, x: Tensor) -> Tensor:
        out = self._convolve(x.contiguous()[:, None].permute(0, 3, 1, 2)).squeeze(2).transpose(1, 2)
        if not self._spread:
            return out
        whole = (x.shape[1] - 1) * self._spread + self.kernel
        return out.reshape(len(x), out.shape[1] * self._spread, -1)[
            :, self.padding : whole - self.padding
        ]


def _by_phase(weight: Tensor, stride: int) -> Tensor:
    """A transposed convolution's weight, for a plain one that makes `stride` outputs side by side
    at each step.

    oneDNN's own transposed convolution rounds differently with the number of threads.
    """
    taps = F.pad(weight, (0, -weight.shape[2] % stride)).unflatten(2, (-1, stride)).flip(2)
    return taps.permute(3, 1, 0, 2).flatten(0, 1)
