"""One step of a streaming convolution, with the residual sum and the snake that follow it."""

import torch
from torch import Tensor

from .choice import fusable
from .operands import CausalFilter
from .rowwise import snake


def convolve_in_steps(
    x: Tensor, tail: Tensor, started: Tensor, residual: Tensor | None, layer: CausalFilter
) -> tuple[Tensor, ...]:
    """Returns the next tail and the result. With `keeps_sum`, what the snake read comes third.

    `tail` has the inputs before `x`, and `started` is [batch]: false for a stream's first chunk.
    """
    length = tail.shape[1]
    if length:
        x = torch.cat((tail, x), 1)
        if layer.lag:
            x[:, length : length + layer.lag].mul_(started.view(-1, 1, 1))
        tail = x[:, -length:].clone()  # a view would keep all of `x` until the step's end

    out = layer.convolve(x)
    if layer.upsampling > 1:
        out = out.reshape(len(x), -1, out.shape[2] // layer.upsampling)
    if residual is not None:
        out.add_(residual)
    if layer.snake is None:
        return tail, out
    activated = snake(out, *layer.snake)
    return (tail, activated, out) if layer.keeps_sum else (tail, activated)


@fusable
def causal_convolution(
    x: Tensor, tail: Tensor, started: Tensor, residual: Tensor | None, layer: CausalFilter
) -> tuple[Tensor, ...]:
    """As `convolve_in_steps`, for a filter that has a `weight`."""
    return convolve_in_steps(x, tail, started, residual, layer)
