"""Runs an engine's steps: eagerly, or by replaying a graph that was captured for their shapes."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import native
from ...kernels.choice import Compare, Kernels, using
from ...kernels.compilation import note_compilation
from .cpu_graphs import CpuGraphs
from .recording import Outputs
from .streams import CudaStream, DeviceStream, open_stream
from .tp_group import TPGroup

_TIMES_SEEN_BEFORE_CAPTURE = 3
_MAX_LATE_CAPTURES = 64
_MAX_LATE_INPUT_BYTES = 8 << 20
_MAX_SHAPES_COUNTED = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that an engine takes. Overlap needs a GPU."""

    kernels: Kernels = Kernels()  # noqa: RUF009
    graphs: bool = True
    overlap: bool = True
    compare_replays: Compare | None = None


class Step(NamedTuple):
    """A forward pass that is ready to launch."""

    work: Callable[[], Outputs]
    variant: Hashable | None
    """What decides its kernels, besides the shapes of its inputs. With None it runs eagerly."""
    before_replay: Callable[[], None] = lambda: None


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Outputs


class GraphRunner:
    """Owns one engine's CUDA graphs, and the buffers that they share.

    Every shape that is seen while `warming_up` is captured. Later, a shape is captured only if it
    recurs, which makes that one step slow.
    """

    def __init__(self, tp_group: TPGroup, paths: FastPaths) -> None:
        self.tp_group = tp_group
        self.stream = tp_group.stream
        self.paths = paths
        self.warming_up = False
        self.profiling = False
        """Makes a warm-up step allocate all that a capture would, but capture nothing."""
        self.replays = 0
        self.eager_steps = 0
        self.capture_error: str | None = None
        """Why this engine's steps cannot be captured."""
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._times_seen: Counter[Hashable] = Counter()
        self._late_captures = 0
        self._buffers: dict[Hashable, Tensor] = {}
        self._cpu_graphs = CpuGraphs()

    @classmethod
    def on(cls, device: torch.device) -> "GraphRunner":
        """Makes a runner for an engine that is built without a `Setup`.

        In a worker, it joins the stream of the node being built.
        """
        stream: DeviceStream | None = CudaStream.entered
        if stream is None or stream.device != device:
            stream = open_stream(device)
        return cls(TPGroup(stream), FastPaths(Kernels.best(device)))

    @property
    def captures(self) -> bool:
        return self.paths.graphs and self.stream.asynchronous and not self.capture_error

    @property
    def records(self) -> bool:
        """Whether it is on a CPU, and replays steps. Those need a variant, but no padding."""
        kernels = self.paths.kernels
        is_plain_c = kernels.fused == "c" and kernels.attention == "torch" and not kernels.compare
        return (
            self.paths.graphs
            and is_plain_c
            and native.kernels is not None
            and self.stream.device.type == "cpu"
            and not self.stream.asynchronous
            and self.tp_group.shard.size == 1
            and not self.capture_error
        )

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def reset_counts(self) -> None:
        self.replays = 0
        self.eager_steps = 0

    def run(self, inputs: list[Tensor], prepared: Step) -> Outputs:
        """Runs the step, which must read its tensors from the list `inputs`.

        A capture puts its own buffers in that list.
        """

        def step() -> Outputs:
            with using(self.paths.kernels):
                return prepared.work()

        variant = prepared.variant
        if variant is not None and self.records:
            return self._run_on_cpu(variant, inputs, step)
        graph = None
        if variant is not None and self.captures:
            if self.profiling:
                return self._run_in_buffers(inputs, step)[0]
            shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
            key = (variant, self.paths.kernels, shapes)
            if key not in self._graphs and self._worth_capturing(key, inputs):
                self._graphs[key] = self._capture(inputs, step)
            graph = self._graphs.get(key)
        if graph is None:
            self.eager_steps += 1
            return step()

        def replay() -> Outputs:
            for buffer, tensor in zip(graph.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            prepared.before_replay()
            graph.replay()
            return {name: tensor.clone() for name, tensor in graph.outputs.items()}

        self.replays += 1
        compare = self.paths.compare_replays
        return compare("graph replay", replay, step) if compare else replay()

    def _run_on_cpu(
        self, variant: Hashable, inputs: list[Tensor], step: Callable[[], Outputs]
    ) -> Outputs:
        outputs, replayed = self._cpu_graphs.run(variant, inputs, step)
        self.capture_error = self._cpu_graphs.error
        if not replayed:
            self.eager_steps += 1
            return outputs
        self.replays += 1
        compare = self.paths.compare_replays
        return compare("graph replay", lambda: outputs, step) if compare else outputs

    def _worth_capturing(self, key: Hashable, inputs: list[Tensor]) -> bool:
        if self.warming_up:
            return True
        if len(self._times_seen) == _MAX_SHAPES_COUNTED:
            self._times_seen.clear()
        self._times_seen[key] += 1
        if self._times_seen[key] == 1:
            note_compilation()  # any library may build something for a shape that it has not met

        if self._late_captures == _MAX_LATE_CAPTURES:
            return False
        if sum(tensor.nbytes for tensor in inputs) > _MAX_LATE_INPUT_BYTES:
            return False
        if self._times_seen[key] != _TIMES_SEEN_BEFORE_CAPTURE:
            return False
        self._late_captures += 1
        return True

    def _capture(self, inputs: list[Tensor], step: Callable[[], Outputs]) -> _Graph | None:
        """Returns None if the step cannot be captured.

        The step is run more than once, which is harmless: it only writes the same KV entries again.
        """
        assert isinstance(self.stream, CudaStream)
        given = list(inputs)
        try:
            with self.tp_group.lockstep():
                # Kernels are compiled and workspaces made in this run. A fault here is the jobs'
                # own, and is raised.
                outputs = self._run_in_buffers(inputs, step)[1]

            def work() -> None:
                for name, tensor in step().items():
                    outputs[name].copy_(tensor)

            try:
                for buffer, tensor in zip(inputs, given, strict=True):
                    buffer.copy_(tensor)
                with self.tp_group.lockstep():
                    with self.stream.refusing_syncs():
                        step()
                    # A capture cannot take back what those runs left in the allocator's cache.
                    if self.warming_up:
                        torch.cuda.empty_cache()
                    return _Graph(list(inputs), self.stream.capture(work), outputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.capture_error = f"{type(error).__name__}: {error}"
                log.warning(
                    "A step cannot be captured as a CUDA graph, so it runs eagerly.", exc_info=True
                )
        except torch.OutOfMemoryError:
            log.warning(
                "There is no memory to capture a step as a CUDA graph, so that shape runs eagerly."
            )
        finally:
            inputs[:] = given
        return None

    def _run_in_buffers(
        self, inputs: list[Tensor], step: Callable[[], Outputs]
    ) -> tuple[Outputs, Outputs]:
        """Puts the graphs' buffers in `inputs`, and runs the step.

        Returns its outputs, and a buffer for each.
        """
        note_compilation()
        inputs[:] = [self._buffer(index, each).copy_(each) for index, each in enumerate(inputs)]
        outputs = step()
        buffers = {name: self._buffer(("out", name), each) for name, each in outputs.items()}
        return outputs, buffers

    def _buffer(self, name: Hashable, like: Tensor) -> Tensor:
        """Returns a view, shaped as `like`, of a buffer that all the graphs share.

        Sharing is safe: inputs are copied in just before a replay, and outputs out just after.
        """
        if name not in self._buffers or len(self._buffers[name]) < like.nbytes:
            size = max(1 << (like.nbytes - 1).bit_length(), 16)
            self._buffers[name] = torch.empty(size, dtype=torch.uint8, device=self.stream.device)
        return self._buffers[name][: like.nbytes].view(like.dtype).view(like.shape)


def batch_buckets(largest: int) -> list[int]:
    """The batch sizes to capture: powers of two to 16, multiples of 8 to 64, then of 32."""
    sizes = (1, 2, 4, 8, *range(16, 64, 8), *range(64, largest, 32))
    smaller = [size for size in sizes if size < largest]
    return [*smaller, largest]
