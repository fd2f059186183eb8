"""Catches, on a CPU, what would stop a step from being captured as a CUDA graph."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from streamflow.kernels import native
from streamflow.kernels.panels import Panels

aten = torch.ops.aten


class HostSync(AssertionError):
    pass


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            syncs = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            syncs = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
                func.tags
            )
        if syncs or func.overloadpacket is aten.lift_fresh:
            raise HostSync(f"{func} moves data between host and device")
        return func(*args, **(kwargs or {}))


class _Function(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("tolist", "numpy", "cpu", "__array__"):
            raise HostSync(f"{func.__name__} reads a tensor on the host")
        return func(*args, **(kwargs or {}))


_unpacked = weakref.WeakKeyDictionary()
_unpack = Panels.unpacked


def _unpacked_once(panels):
    """Without the C kernels, every product would lay its weight out again, which is most of such a
    test's time.
    """
    if panels not in _unpacked:
        _unpacked[panels] = _unpack(panels)
    return _unpacked[panels]


@contextlib.contextmanager
def no_host_sync():
    """Runs the torch kernels, as a GPU would, and not the C ones.

    Inference mode would hide some syncs.
    """
    unpacking = mock.patch.object(Panels, "unpacked", _unpacked_once)
    with (
        mock.patch.object(native, "kernels", None),
        unpacking,
        torch.no_grad(),
        _Function(),
        _Dispatch(),
    ):
        yield


def guard(engine):
    """From now on, a sync in one of this engine's steps is an error."""
    engine.forward = no_host_sync()(engine.forward)
    return engine


def guard_all(components):
    for component in components.values():
        for engine in component.loaded.engines:
            guard(engine)
