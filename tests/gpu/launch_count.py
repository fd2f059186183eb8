"""Counts what a step would launch on a GPU, by running it on the meta device."""

import collections
import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from streamflow.kernels.gpu import launching

from .races import tensors_among

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_SEVERAL_LAUNCHES = {
    "constant_pad_nd": 2,  # a fill and a copy
    "convolution": 2,  # cuDNN leaves the bias to another kernel
    "index_copy": 2,  # a copy and the writes, as for the next two
    "masked_fill": 2,
    "scatter": 2,
    "sort": 3,
    "topk": 10,  # a radix select over a vocabulary
}


class LaunchCount(TorchDispatchMode):
    """Every Triton launch, and every torch operator that writes memory. Views are free.

    A product or an attention call of torch's counts as one, though a library may split it.
    """

    def __init__(self):
        super().__init__()
        self.by_name = collections.Counter()
        self.bytes_made = 0

    @contextlib.contextmanager
    def counting(self):
        with self, mock.patch.object(launching, "launch", self._note_triton):
            yield

    def _note_triton(self, kernel, grid, *arguments, **constants):
        self.by_name[kernel.__name__] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name != "rms_norm":  # which is one kernel on a GPU
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result

        result = func(*args, **kwargs)
        on_device = [tensor for tensor in tensors_among(result) if tensor.is_meta]
        given = {tensor.untyped_storage() for tensor in tensors_among((args, kwargs))}
        made = {tensor.untyped_storage() for tensor in on_device} - given
        self.bytes_made += sum(storage.nbytes() for storage in made)
        changes_values = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if on_device and (made or changes_values) and name not in _NO_LAUNCH:
            self.by_name[name] += _SEVERAL_LAUNCHES.get(name, 1)
        return result
