"""The interface between a worker and its engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar


class Job:
    """One request's share of an engine's step."""

    rank: int = 0
    """The request's place in the global order of arrival, which decides who gets memory."""
    due: float = 0.0
    """When the worker would like it done, which decides who gets the device."""

    def __init__(self, engine: "Engine[Any]") -> None:
        self.engine = engine

    def run_alone(self) -> Any:
        """Step an otherwise idle engine until this job is done: for warming up, and for tests."""
        self.engine.submit(self)
        while not (finished := self.engine.step()):
            pass
        ((_, result),) = finished
        if isinstance(result, Exception):
            raise result
        return result


JobT = TypeVar("JobT", bound=Job)
UNFINISHED: Any = object()


class Engine(ABC, Generic[JobT]):
    """Runs `forward`, a pure function of tensors that never reads a value back to the host, on batches of jobs."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        self.waiting: dict[JobT, None] = {}

    def submit(self, job: JobT) -> None:
        self.waiting[job] = None

    def withdraw(self, job: JobT) -> None:
        del self.waiting[job]

    def step(self) -> list[tuple[JobT, Any]]:
        """Run one batch. Returns the jobs that it finished, each with its result or its exception."""
        finished = [pair for pair in self._run_isolating_faults(self._choose()) if pair[1] is not UNFINISHED]
        for job, _ in finished:
            self.withdraw(job)
        return finished

    def held(self) -> dict[str, int]:
        """What requests hold here. All zero when none is in flight."""
        return {"jobs": len(self.waiting)}

    def _run_isolating_faults(self, batch: list[JobT]) -> list[tuple[JobT, Any]]:
        try:
            return list(zip(batch, self._run(batch), strict=True))
        except Exception as error:
            if len(batch) == 1:
                return [(batch[0], error)]
        return [pair for job in batch for pair in self._run_isolating_faults([job])]

    @abstractmethod
    def _choose(self) -> list[JobT]:
        """The next batch: at least one of the waiting jobs."""

    @abstractmethod
    def _run(self, batch: list[JobT]) -> list[Any]:
        """A result, or UNFINISHED, for each job. If it raises, the jobs must be fit to run again."""
