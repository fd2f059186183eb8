"""Convolutions over time."""

from torch import Tensor

from ..kernels.convolution import pack_convolution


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
        self.kernel, self.stride, self.padding, self.dilation = weight.shape[2], stride, padding, dilation
        self._convolve = pack_convolution(weight[:, :, None], bias, stride, padding, dilation, groups, transposed)

    def __call__(self, x: Tensor) -> Tensor:
        image = self._convolve(x.contiguous()[:, None].permute(0, 3, 1, 2))
        return image.squeeze(2).transpose(1, 2)
