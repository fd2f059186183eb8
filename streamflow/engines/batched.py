"""The engine for steps that need no KV cache."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .base import Engine, Job
from .device.cuda_graphs import GraphRunner, Outputs, Step, batch_buckets
from .device.staging import Staging


class Buckets:
    """The lengths to which inputs are padded, so that requests share batches and kernels meet only
    warmed shapes.
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        self._sizes = sorted(set(sizes))

    @classmethod
    def up_to(cls, largest: int, step: int) -> "Buckets":
        """Multiples of `step`, spaced so that padding adds at most a step or a quarter, and
        `largest` itself.
        """
        sizes = [step]
        while sizes[-1] < largest:
            sizes.append(sizes[-1] + max(sizes[-1] // 4 // step, 1) * step)
        return cls([*sizes[:-1], largest])

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)

    def fit(self, length: int) -> int:
        """The smallest bucket that holds `length`; beyond the largest, a multiple of the
        smallest.
        """
        index = bisect.bisect_left(self._sizes, length)
        return (
            self._sizes[index]
            if index < len(self._sizes)
            else -(-length // self._sizes[0]) * self._sizes[0]
        )

    def pad(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[length, ...] -> the same with rows of zeros added, and a boolean mask of the real
        rows.
        """
        size = self.fit(len(rows))
        padded = rows.new_zeros(size, *rows.shape[1:])
        padded[: len(rows)] = rows
        return padded, torch.arange(size, device=rows.device) < len(rows)


class _Row(Job):
    def __init__(self, engine: "BatchedEngine", tensors: tuple[Tensor, ...]) -> None:
        super().__init__(engine)
        self.tensors = tensors
        self.shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]


class BatchedEngine(Engine[_Row]):
    """Stacks the jobs whose tensors have equal shapes.

    `forward` returns a tensor or a tuple, batch axis first.

    Per-request state, such as a convolution's tail, is one more input and output, which the op
    keeps between firings.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        device: torch.device,
        max_batch: int,
        *,
        runner: GraphRunner | None = None,
    ) -> None:
        super().__init__(forward, runner or GraphRunner.on(device))
        self._max_batch = max_batch

    def run(self, *tensors: Tensor) -> Job:
        """A job for one request. Its tensors and its results have no batch axis."""
        return _Row(self, tensors)

    def _choose(self, candidates: list[_Row], most: int, seconds: float) -> list[_Row]:
        queue = sorted(candidates, key=lambda job: job.due)
        return [job for job in queue if job.shapes == queue[0].shapes][: min(self._max_batch, most)]

    def _run(self, batch: list[_Row]) -> list[Any]:
        sizes = [len(batch)]
        if self.runner.captures:
            sizes = [size for size in batch_buckets(self._max_batch) if size >= len(batch)]
        outputs = self._run_best_size(
            sizes, lambda size: self._launch_rows(batch + batch[-1:] * (size - len(batch)))
        )
        if None in outputs:
            return list(outputs[None].unbind()[: len(batch)])
        return list(
            zip(*(output.unbind()[: len(batch)] for output in outputs.values()), strict=True)
        )

    def _launch_rows(self, rows: list[_Row]) -> Outputs:
        staging = Staging(self.runner.stream)
        for column in zip(*(job.tensors for job in rows), strict=True):
            staging.add_joined([tensor[None] for tensor in column])
        return self._launch(None, staging)

    def _prepare(self, metadata: None, staging: Staging) -> Step:
        inputs = staging.tensors

        def work() -> Outputs:
            outputs = self.forward(*inputs)
            return {None: outputs} if isinstance(outputs, Tensor) else dict(enumerate(outputs))

        return Step(work, ())
