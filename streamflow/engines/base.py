"""The interface between a worker and its engines."""

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..errors import UnavailableError
from .device.cuda_graphs import GraphRunner, Outputs, Step
from .device.later import PASSED, Later, StreamEvent
from .device.staging import Received, Staging

_STEPS_BEFORE_REGROWING = 256


class Job:
    """One request's share of an engine's step."""

    request: int = 0
    """The request's place in the global order of arrival, which decides who gets memory."""
    depth: int = 0
    """How far along its Walk its stage is."""
    submitted: float = 0.0
    due: float = 0.0
    """When the worker would like it done, which decides who gets the device."""
    urgent: bool = False
    """Whether it gets a place in a batch before older jobs."""
    pending_stop: Later[Any] | None = None
    """For a job in a turn that its loop began early, the stop signal that would show the turn to be
    one too many.
    """

    def __init__(self, engine: "Engine[Any]") -> None:
        self.engine = engine

    def run_alone(self) -> Any:
        """Step an otherwise idle engine until this job is done: for warming up, and for tests."""
        self.engine.submit(self)
        while not (finished := self.engine.step()):
            pass
        self.engine.runner.stream.drain()
        ((_, result),) = finished
        if isinstance(result, Exception):
            raise result
        return result


JobT = TypeVar("JobT", bound=Job)
UNFINISHED: Any = object()


class SchedulingError(Exception):
    """Raised by `Engine._choose`, from the error that it met in making room for `job`."""

    def __init__(self, job: Any) -> None:
        self.job = job


class Engine(ABC, Generic[JobT]):
    """Runs `forward`, a pure function of tensors that never reads a value back to the host, on
    batches of jobs.

    On a GPU a step returns once it is queued, with tensors that the device has yet to fill.
    """

    def __init__(self, forward: Callable[..., Any], runner: GraphRunner | None = None) -> None:
        self.forward = forward
        self.waiting: dict[JobT, None] = {}
        self.runner = runner or GraphRunner.on(torch.device("cpu"))
        self.runner.tp_group.register(self._follow)
        self.last_requests: list[int] = []
        """Those of the jobs in the latest step."""
        self._last_steps = deque([PASSED, PASSED], 2)
        self._most_jobs = sys.maxsize
        self._steps_left_shrunk = 0

    @property
    def has_room(self) -> bool:
        """One step may wait behind the one that is running.

        A longer queue would only split batches.
        """
        return self._last_steps[0].passed

    def submit(self, job: JobT) -> None:
        self.waiting[job] = None

    def withdraw(self, job: JobT) -> None:
        self.waiting.pop(job, None)

    def fetch(self, tensor: Tensor) -> Later[Tensor]:
        """A copy on the host of something that this engine's steps made."""
        return self.runner.stream.fetch(tensor)

    def upload(self, tensor: Tensor) -> Tensor:
        """The tensor on this engine's device.

        Unlike `Tensor.to`, it does not wait for the steps that are queued.
        """
        stream = self.runner.stream
        return tensor if tensor.device.type == stream.device.type else stream.upload([tensor])[0]

    @property
    def last_event(self) -> StreamEvent:
        return self._last_steps[-1]

    def step(self, due_by: float = math.inf, seconds: float = math.inf) -> list[tuple[JobT, Any]]:
        """Run one batch. Returns the jobs that it finished, each with its result or its exception.

        Work that can be divided is cut so that the step takes about `seconds`.
        """
        stream = self.runner.stream
        self._steps_left_shrunk -= 1
        if not self._steps_left_shrunk:
            self._most_jobs = sys.maxsize
        candidates = [job for job in self.waiting if job.due <= due_by]
        with stream.visit():
            try:
                results = self._run_isolating_faults(
                    self._choose(candidates, self._most_jobs, seconds)
                )
            except SchedulingError as error:
                short_of_memory = isinstance(error.__cause__, torch.OutOfMemoryError)
                results = [(error.job, _out_of_memory() if short_of_memory else error.__cause__)]
            self._last_steps.append(stream.record_event())
        if not self.runner.paths.overlap:
            stream.drain()
        self.last_requests = [job.request for job, _ in results]
        finished = [pair for pair in results if pair[1] is not UNFINISHED]
        for job, _ in finished:
            self.withdraw(job)
        return finished

    def held(self) -> dict[str, int]:
        """What requests hold here. All zero when none is in flight."""
        return {"jobs": len(self.waiting)}

    def _run_isolating_faults(self, batch: list[JobT]) -> list[tuple[JobT, Any]]:
        try:
            return list(zip(batch, self._run(batch), strict=True))
        except torch.OutOfMemoryError:
            # The rest is done outside this block, whose traceback holds the step's tensors.
            short_of_memory = True
        except Exception as error:
            if len(batch) == 1:
                return [(batch[0], error)]
            short_of_memory = False
        if len(batch) == 1:
            return (
                self._run_isolating_faults(batch)
                if self._shrink(batch[0])
                else [(batch[0], _out_of_memory())]
            )
        half = len(batch) // 2
        if short_of_memory:
            self._most_jobs = min(self._most_jobs, half)
            self._steps_left_shrunk = _STEPS_BEFORE_REGROWING
        return self._run_isolating_faults(batch[:half]) + self._run_isolating_faults(batch[half:])

    def _run_best_size(self, sizes: Sequence[Any], launch: Callable[[Any], Outputs]) -> Outputs:
        """That is the first.

        A rehearsal runs them all, largest first, and a profile only the largest that fits.
        """
        for size in reversed(sizes[1:] if self.runner.warming_up else ()):
            with contextlib.suppress(torch.OutOfMemoryError):
                outputs = launch(size)
                if self.runner.profiling:
                    return outputs
        return launch(sizes[0])

    def _launch(self, metadata: Any, staging: Staging) -> Outputs:
        """`metadata` is plain data: what, besides the staged tensors, the step depends on."""
        runner = self.runner
        staged = len(staging)
        step = self._prepare(metadata, staging)
        inputs = staging.upload()
        runner.tp_group.call_on_other_ranks(
            self._follow, metadata, staged, runner.warming_up, runner.profiling, tensors=inputs
        )
        with runner.tp_group.lockstep():
            return runner.run(inputs, step)

    def _follow(
        self, metadata: Any, staged: int, warming_up: bool, profiling: bool, *inputs: Tensor
    ) -> None:
        self.runner.warming_up = warming_up
        self.runner.profiling = profiling
        self._launch(metadata, Received(self.runner.stream, inputs, staged))

    @abstractmethod
    def _prepare(self, metadata: Any, staging: Staging) -> Step:
        """It may stage more."""

    @abstractmethod
    def _choose(self, candidates: list[JobT], most: int, seconds: float) -> list[JobT]:
        """The next batch: at least one of them."""

    @abstractmethod
    def _run(self, batch: list[JobT]) -> list[Any]:
        """A result, or UNFINISHED, for each job.

        If it raises, the jobs must be fit to run again.
        """

    def _shrink(self, job: JobT) -> bool:
        """Make the job's next step smaller, if that is possible."""
        return False


def _out_of_memory() -> UnavailableError:
    return UnavailableError(
        "The device is out of memory, even for this request alone. A lower `kv_memory` frees some."
    )
