"""Compiles, for one GPU architecture and with no GPU, what the published models launch.

Prints a line for each kernel.

Arguments are specialised as at a real launch, since their alignment decides how loads are
pipelined.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from streamflow.kernels import gpu
from streamflow.kernels.gpu import launching
from streamflow.kernels.quantized import Quantized

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
BACKEND = make_backend(TARGET)
HALF = torch.bfloat16
FULL = torch.float32


def compile_only(kernel, grid, *arguments, **constants):
    bound, kinds, options = create_function_from_signature(
        kernel.signature, kernel.params, BACKEND
    )(*arguments, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(
        BACKEND, constants, bound, kinds, options
    )
    compiled = triton.compile(
        ASTSource(kernel, signature, constexprs, attributes), TARGET, options.__dict__
    )
    assert compiled.asm["cubin"]
    assert max(grid[1:], default=0) < 2**16
    print(kernel.__name__, compiled.metadata.shared, constants)


def blank(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def paged(heads, kv_heads, size, steps, dtype=HALF, window=None):
    for spans, rows in steps:
        tables = {
            "table": blank(spans + 1, 4, dtype=torch.int32),
            "pages": blank(4096, dtype=torch.int32),
        }
        gpu.attend(
            blank(rows, heads, size, dtype=dtype),
            blank(64, 16, 2, kv_heads, size, dtype=dtype),
            window,
            None,
            **tables,
        )


launching.launch = compile_only
DECODE = (32, 32)
PROMPT = (33, 1057)

paged(32, 4, 128, [(1, 1), DECODE, PROMPT])  # Qwen3-Omni's Thinker
paged(16, 2, 128, [DECODE, PROMPT])  # its Talker
paged(24, 8, 128, [DECODE, PROMPT])  # Orpheus
paged(28, 4, 128, [DECODE, (3, 3 * 4098)])  # BAGEL
paged(8, 1, 256, [DECODE, (4, 4 * 968)])  # pi0.5
paged(8, 1, 256, [(4, 200)], FULL)
paged(20, 20, 64, [DECODE, PROMPT])  # Whisper large; V-JEPA 2 differs only in its number of heads
paged(16, 16, 72, [PROMPT], torch.float16, window=512)  # SigLIP's head size
for queries in (1, 2):  # the code predictor
    gpu.attend(blank(32 * queries, 16, 128), blank(32, 16, 2, 8, 128), None, None, length=5)
window = blank(16, 79, 2, 16, 64, dtype=FULL)  # Code2Wav
gpu.attend(
    blank(128, 16, 64, dtype=FULL), window, 72, None, length=79, first=blank(16, dtype=torch.int64)
)

for width, inner, each, dtype in ((2048, 768, 8, HALF), (1024, 384, 6, HALF), (1024, 384, 6, FULL)):
    weights = blank(128, 2 * inner, width, dtype=dtype), blank(128, width, inner, dtype=dtype)
    for rows in (32, 1057):
        routes = blank(rows, each, dtype=torch.int64), blank(rows, each, dtype=FULL)
        gpu.mix_experts(blank(rows, width, dtype=dtype), *routes, *weights)
    gpu.top_k(blank(32, 128, dtype=dtype), each)
gpu.quantized_product(blank(32, 3072), Quantized.of(blank(5120, 3072), "fp8"), None)
gpu.quantized_product(blank(1, 3584), Quantized.of(blank(4608, 3584), "int8"), blank(4608))
weights = (Quantized.of(blank(128, *shape), "fp8") for shape in ((1536, 2048), (2048, 768)))
gpu.mix_experts(
    blank(32, 2048), blank(32, 8, dtype=torch.int64), blank(32, 8, dtype=FULL), *weights
)
# Orpheus's head.
gpu.chosen_product(blank(32, 3072), blank(32, dtype=torch.int64), blank(7, 4096, 3072))

angles = blank(32, 1, 128, dtype=FULL), blank(32, 1, 128, dtype=FULL)
gpu.rms_norm(blank(32, 3584), blank(3584), 1e-6)
gpu.add_rms_norm(blank(32, 2048), blank(32, 2048), blank(2048), 1e-6)
gpu.norm_and_rotate(blank(32, 40, 128)[:, :36], 32, blank(128), blank(128), 1e-6, *angles)
gpu.rotate_halves(blank(32, 16, 72), *(part[..., :72] for part in angles))
gpu.store_entries(
    blank(99, 2, 4, 128), blank(32, dtype=torch.int64), blank(32, 4, 128), blank(32, 4, 128)
)
gpu.gated_silu(blank(32, 2 * 18944))
gpu.snake(blank(16, 15360, 96, dtype=FULL), blank(96, dtype=FULL), blank(96, dtype=FULL))
for vocabulary, dtype in ((2048, HALF), (4097, HALF), (3072, FULL), (152064, HALF)):
    gpu.draw_tokens(
        blank(32, vocabulary, dtype=dtype),
        blank(32, 2, dtype=FULL),
        blank(32, 2, dtype=torch.int64),
        64,
        1,
    )
