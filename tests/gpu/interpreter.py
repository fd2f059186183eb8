"""Triton's interpreter, for machines with no GPU. Import this before any kernel."""

import dataclasses
import functools
import inspect
import os

import numpy as np
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _mend_interpreter():
    """It fails on a loop bound read from memory under NumPy 2.4, multiplies bfloat16's bits as
    integers, and rounds to bfloat16 and FP8 in other ways than a GPU.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor
    dot = interpreter.InterpreterBuilder.create_dot

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle(
            (x.data.astype(np.uint32) << 16).view(np.float32), tl.float32
        )

    float_types = {
        tl.float32: (torch.float32, np.int32),
        tl.float16: (torch.float16, np.int16),
        tl.bfloat16: (torch.bfloat16, np.int16),
        tl.float8e4nv: (torch.float8_e4m3fn, np.int8),
    }

    def convert_float(data, source, target, rounding_mode):
        source_type, source_bits = float_types[source.scalar]
        target_type, target_bits = float_types[target.scalar]
        converted = (
            torch.from_numpy(data.copy().view(source_bits)).view(source_type).to(target_type)
        )
        return converted.view(getattr(torch, target_bits.__name__)).numpy()

    interpreter._convert_float = convert_float
    interpreter._patch_lang_tensor = patch_with_index
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, widened(a), widened(b), *rest
    )


def _hasten_interpreter():
    """At each call within a kernel it searches the language for builtins, and it computes checks
    that nothing reads.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builtins_of = functools.cache(
        lambda owner: [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]
    )

    def patch_builtins(owner, builder, scope):
        for name in builtins_of(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        builtins_of(owner)  # before any is patched
    builder = interpreter.interpreter_builder
    interpreter._patch_builtin = patch_builtins
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _use_large_tiles():
    """It runs one program at a time, and takes as long for a small tile as for a large one."""
    from streamflow.kernels.gpu import tiles

    tiles.BUSY_PROGRAMS = 2


if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    _mend_interpreter()
    _hasten_interpreter()
    _use_large_tiles()
