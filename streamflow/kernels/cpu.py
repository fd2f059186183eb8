"""What this CPU can do."""

import enum

import torch


class Instructions(enum.IntEnum):
    """The instruction sets as `csrc/native.h` numbers them. Each includes those before it."""

    PLAIN = 0
    AVX2 = 1
    AVX512 = 2
    VNNI = 3
    BF16 = 4
    AMX = 5


def has_native_bfloat16() -> bool:
    """Whether the CPU computes in bfloat16. Emulation is several times slower than float32."""
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return bool(probe and probe()) and widest_vectors() == "AVX512"


def widest_vectors() -> str:
    """Names the vector instructions of torch, such as AVX2. ATEN_CPU_CAPABILITY can lower them."""
    return torch.backends.cpu.get_cpu_capability()
