"""Records a step on a CPU as a list of calls, to replay without the Python that made them.

The calls are those of the C kernels and of torch's operators. As in a CUDA graph, they hold
addresses, so every tensor that the step makes is put in a pool that outlives them.
"""

import functools
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels import native

Outputs = Mapping[Any, Tensor]

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty)
_READS_ON_THE_HOST = ("tolist", "numpy", "__array__", "__dlpack__")
_MIN_BLOCK_BYTES = 64


class BlockPool:
    """Owns the memory of an engine's recordings, which share it since they never run together.

    While a step is recorded, a block is lent for as long as the step refers to it. So a replay
    reuses memory just as the step did, and the pool is no larger than one step needs.
    """

    def __init__(self) -> None:
        self.lent = 0
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    def empty_like(self, example: Tensor) -> Tensor:
        dense = torch.empty_like(example)  # the meta device would import sympy
        size = max(1 << (dense.nbytes - 1).bit_length(), _MIN_BLOCK_BYTES)
        if self._free[size]:
            block = self._free[size].pop()
        else:
            block = torch.empty(size, dtype=torch.uint8)
            self._blocks[block.data_ptr()] = block

        # The array lives for as long as any view of the tensor that is made from it.
        lease = block.numpy()
        self.lent += 1
        weakref.finalize(lease, self._take_back, block).atexit = False
        return torch.from_numpy(lease).view(dense.dtype).as_strided(dense.shape, dense.stride())

    def owns(self, tensor: Tensor) -> bool:
        return _address_of(tensor) in self._blocks

    def without_lease(self, tensor: Tensor) -> Tensor:
        """Returns a tensor on the same memory, which does not keep its block lent."""
        block = self._blocks.get(_address_of(tensor))
        if block is None:
            return tensor.detach()
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return block.view(tensor.dtype).as_strided(*layout)

    def _take_back(self, block: Tensor) -> None:
        self.lent -= 1
        self._free[len(block)].append(block)


class Recording(NamedTuple):
    inputs: list[Tensor]
    calls: list[Callable[[], object]]
    outputs: Outputs
    addressed: list[Tensor]
    """The tensors whose addresses the calls hold, so that none is freed."""

    def replay(self, inputs: Sequence[Tensor]) -> Outputs:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        for call in self.calls:
            call()
        return {name: tensor.clone() for name, tensor in self.outputs.items()}


def record(
    pool: BlockPool, inputs: list[Tensor], step: Callable[[], Outputs]
) -> tuple[Outputs, Recording | str]:
    """Runs the step, which must read its tensors from the list `inputs`.

    Returns its outputs, and its recording or else the reason that it cannot be replayed.
    """
    recorder = _Recorder(pool)
    given = list(inputs)
    lent_before = pool.lent  # to the traceback of a step that failed
    try:
        inputs[:] = [pool.empty_like(tensor).copy_(tensor) for tensor in given]
        buffers = list(map(pool.without_lease, inputs))
        with _recording_c_calls(recorder), _HostReads(recorder), recorder:
            outputs = step()
    finally:
        inputs[:] = given

    results = {name: tensor.clone() for name, tensor in outputs.items()}
    outputs = {name: pool.without_lease(tensor) for name, tensor in outputs.items()}
    if pool.lent > lent_before:
        gc.collect()
    if pool.lent > lent_before:
        return results, "it keeps a tensor from one step to the next"
    recording = Recording(buffers, recorder.calls, outputs, recorder.addressed)
    return results, recorder.obstacle or recording


class _Recorder(TorchDispatchMode):
    """Runs each operator, moves what it has made into the pool, and notes how to do that again."""

    def __init__(self, pool: BlockPool) -> None:
        super().__init__()
        self.pool = pool
        self.calls: list[Callable[[], object]] = []
        self.addressed: list[Tensor] = []
        self.obstacle: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first recording would import torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        pool = self.pool
        kwargs = kwargs or {}
        if operator.overloadpacket is aten.lift_fresh:
            operator = aten.clone.default  # a constant, which the step may go on to change
        result = operator(*args, **kwargs)
        if operator.overloadpacket in _ALLOCATIONS:
            return pool.empty_like(result)
        if _depends_on_values(operator, args, result):
            self.obstacle = f"the result of {operator} depends on a tensor's values"

        given = {_address_of(each) for each in tree_leaves((args, kwargs)) if _is_tensor(each)}
        targets: list[Tensor | None] = []

        def move_if_new(tensor: Tensor) -> Tensor:
            if _address_of(tensor) in given:
                targets.append(None)
                return tensor
            moved = pool.empty_like(tensor).copy_(tensor)
            targets.append(pool.without_lease(moved))
            return moved

        result = tree_map_only(Tensor, move_if_new, result)
        makes_tensors = any(target is not None for target in targets)
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if makes_tensors or writes:  # otherwise it only makes views
            args, kwargs = tree_map_only(Tensor, pool.without_lease, (args, kwargs))
            call = functools.partial(operator, *args, **kwargs)
            self.calls.append(functools.partial(_store, call, targets) if makes_tensors else call)
        return result


class _HostReads(TorchFunctionMode):
    """Watches the ways to a tensor's memory that go past the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READS_ON_THE_HOST:
            self._recorder.obstacle = f"it reads a tensor's values by {name}"
        elif name == "data_ptr" and not self._recorder.pool.owns(args[0]):
            self._recorder.addressed.append(args[0])
        return function(*args, **(kwargs or {}))


class _RecordedKernels:
    """Stands in for the module of C kernels. Other threads' calls are no part of the step."""

    def __init__(self, kernels: object, recorder: _Recorder) -> None:
        self._kernels = kernels
        self._calls = recorder.calls
        self._pool = recorder.pool
        self._thread = threading.get_ident()

    def run_eagerly(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if threading.get_ident() != self._thread:
            return function(*tensors)
        native.kernels = self._kernels
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                function(*tensors)
                self._calls.append(
                    functools.partial(function, *map(self._pool.without_lease, tensors))
                )
        finally:
            native.kernels = self

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._kernels, name)
        if threading.get_ident() != self._thread or not callable(kernel):
            return kernel

        def call_and_record(*arguments: object) -> object:
            self._calls.append(functools.partial(kernel, *arguments))
            return kernel(*arguments)

        return call_and_record


@contextmanager
def _recording_c_calls(recorder: _Recorder) -> Iterator[None]:
    kernels = native.kernels
    native.kernels = _RecordedKernels(kernels, recorder)
    try:
        yield
    finally:
        native.kernels = kernels


def _store(call: Callable[[], Any], targets: list[Tensor | None]) -> None:
    result = call()
    tensors = [result] if _is_tensor(result) else filter(_is_tensor, result)
    for target, tensor in zip(targets, tensors, strict=True):
        if target is not None:
            target.copy_(tensor)


def _depends_on_values(operator: Any, args: Any, result: object) -> bool:
    """Whether Python could learn from the result something that differs between steps."""
    if operator.overloadpacket is aten.index:
        return any(_is_tensor(index) and index.dtype is torch.bool for index in args[1])
    is_number = isinstance(result, int | float | complex)
    return is_number or torch.Tag.dynamic_output_shape in operator.tags


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _address_of(tensor: Tensor) -> int:
    """The start of its storage. oneDNN's packed weights have none that can be seen."""
    return 0 if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
