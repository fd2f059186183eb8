"""What this CPU can do."""

import enum

import torch


class Instructions(enum.IntEnum):
    """As `_native.h` numbers them. Each includes those before it."""

    PLAIN = 0
    AVX2 = 1
    AVX512 = 2
    BF16 = 3
    AMX = 4


def has_native_bfloat16() -> bool:
    """Without native instructions bfloat16 is emulated, and several times slower than float32."""
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return bool(probe and probe()) and widest_vectors() == "AVX512"


def widest_vectors() -> str:
    """Such as AVX2 or AVX512. The variable ATEN_CPU_CAPABILITY lowers it."""
    return torch.backends.cpu.get_cpu_capability()
