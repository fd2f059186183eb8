"""On a CPU, a row's result has the same bits in any batch, in any chunk of its prompt and on any
number of threads.
"""

import contextlib
import itertools
import random
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from streamflow.kernels import library
from streamflow.kernels.attention import Span, attend_to_all, reference_attend
from streamflow.kernels.choice import PLAIN, using
from streamflow.kernels.cpu import Instructions
from streamflow.kernels.experts import pack_choices, pack_experts
from streamflow.kernels.linear import pack_linear
from streamflow.kernels.panels import Panels
from streamflow.kernels.rowwise import (
    add_rms_norm,
    gated_silu,
    rms_norm,
    sigmoid,
    silu,
    snake,
    softplus,
    tanh_gelu,
)
from streamflow.kernels.sampling import LOW_32, draw_tokens, hashed_normal
from streamflow.layers import Conv1d, LayerNorm, Rotary
from tests.helpers import ROOT

needs_c_products = pytest.mark.skipif(
    not Panels.can_multiply(torch.ones(1)), reason="it needs the C kernels and AVX2"
)
pytestmark = needs_c_products
in_both_dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"]
)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(
    params=[Instructions.PLAIN, Instructions.AVX2, Instructions.AVX512, Instructions.BF16],
    ids=lambda each: each.name,
)
def each_attention_kernel(request):
    if request.param > library.choose_instructions(library.kernels):
        pytest.skip("this processor lacks those instructions")
    assert library.kernels.use_instructions(request.param) == request.param
    yield
    library.choose_instructions(library.kernels)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_rows_stand_alone(function, *tensors):
    """Each tensor has a row for each row of the result."""
    rows = len(tensors[0])
    with threads(1):
        whole = function(*tensors)
    for count in (1, 2, 3, 5, 7, 9, 16, 17, 33, rows):
        chosen = torch.randperm(rows)[:count]
        with threads(random.choice([1, 2, 3, 7]) if count < rows else 3):
            assert torch.equal(function(*(each[chosen] for each in tensors)), whole[chosen]), (
                f"{count} rows"
            )


@in_both_dtypes
@pytest.mark.parametrize("weights", ["16 bits", "32 bits", "int8", "fp8", "int4"])
@pytest.mark.parametrize(("outputs", "depth"), [(1, 64), (70, 600), (33, 7), (1030, 1024)])
def test_a_product(outputs, depth, weights, dtype):
    weight = torch.randn(outputs, depth) / depth**0.5
    if weights == "16 bits":
        weight = weight.bfloat16()
    quantization = weights if weights in ("int8", "fp8", "int4") else None
    product = pack_linear(weight.to(dtype), torch.randn(outputs).to(dtype), quantization)
    assert_rows_stand_alone(product, torch.randn(200, depth).to(dtype))


@pytest.mark.parametrize("quantization", [None, "int8", "fp8", "int4"])
def test_avx2_gives_a_float32_product_the_same_bits_as_wider_vectors(quantization):
    product = pack_linear(torch.randn(1030, 1024), torch.randn(1030), quantization)
    x = torch.randn(200, 1024)
    widest = product(x)
    try:
        for limit in (Instructions.AVX2, Instructions.AVX512):
            library.kernels.use_instructions(limit)
            for rows in (*range(1, 7), 200):
                assert torch.equal(product(x[:rows]), widest[:rows])
    finally:
        library.choose_instructions(library.kernels)


@in_both_dtypes
@pytest.mark.parametrize("quantization", [None, "int8", "fp8", "int4"])
@pytest.mark.parametrize(("width", "inner"), [(72, 24), (64, 13)])
def test_experts(width, inner, quantization, dtype):
    gate_up = torch.randn(6, 2 * inner, width).to(dtype)
    down = torch.randn(6, width, inner).to(dtype)
    x = torch.randn(150, width).to(dtype)
    shares, chosen = torch.rand(150, 6).topk(3)
    assert_rows_stand_alone(pack_experts(gate_up, down, quantization), x, chosen, shares)
    assert_rows_stand_alone(pack_choices(gate_up), x, chosen[:, 0])


@in_both_dtypes
@pytest.mark.parametrize("width", [2, 70, 1030])
def test_norms_and_activations(width, dtype):
    x, other = torch.randn(2, 101, width).mul(3).to(dtype)
    weight, bias = torch.randn(2, width).to(dtype)
    for function in (
        gated_silu,
        tanh_gelu,
        sigmoid,
        silu,
        softplus,
        F.gelu,
        LayerNorm(weight, bias),
    ):
        assert_rows_stand_alone(function, x)
    assert_rows_stand_alone(lambda x: rms_norm(x, weight, 1e-5), x)
    assert_rows_stand_alone(lambda x, other: add_rms_norm(x, other, weight, 1e-5)[1], x, other)
    assert_rows_stand_alone(
        lambda x, other: x.addcmul(other, weight).addcmul(other, x[:, :1]), x, other
    )
    assert_rows_stand_alone(lambda x: snake(x, weight, bias), x)
    assert_rows_stand_alone(lambda x: x.softmax(-1, dtype=torch.float32), x)
    assert_rows_stand_alone(
        lambda x, angles: Rotary(angles)(x[:, None]), x, torch.rand(101, width // 2) * 5000
    )
    assert_rows_stand_alone(
        lambda places: hashed_normal(torch.tensor(5), places), torch.randint(9999, (101, width))
    )
    for ours, theirs in ((sigmoid, F.sigmoid), (silu, F.silu), (softplus, F.softplus)):
        torch.testing.assert_close(ours(x * 20), theirs(x * 20))


@in_both_dtypes
@pytest.mark.parametrize(
    ("outputs", "channels", "groups"), [(35, 6, 1), (35, 7, 1), (1, 34, 1), (21, 21, 21), (6, 4, 2)]
)
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 3, 1), (2, 9, 3)])
def test_a_convolution(outputs, channels, groups, stride, padding, dilation, dtype):
    weight = torch.randn(outputs, channels // groups, 7).to(dtype)
    bias = torch.randn(outputs).to(dtype)
    convolve = Conv1d(
        weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    x = torch.randn(5, 300, channels).to(dtype)
    assert_rows_stand_alone(convolve, x)
    assert torch.equal(convolve(x[:, :100])[:, :30], convolve(x)[:, :30])
    exact = F.conv1d(
        x.mT.double(), weight.double(), bias.double(), stride, padding, dilation, groups
    ).mT
    torch.testing.assert_close(
        convolve(x).double(), exact, atol=2e-5, rtol=2**-8 if dtype is torch.bfloat16 else 0
    )


@in_both_dtypes
@pytest.mark.usefixtures("each_attention_kernel")
@pytest.mark.parametrize("window", [None, 5, 150])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 10), (8, 1, 128), (2, 2, 80), (2, 1, 7)]
)
def test_attention_in_any_chunks_beside_any_other_spans(heads, kv_heads, size, window, dtype):
    length = 301
    page_size = random.choice([4, 16])
    stored = torch.randn(100, page_size, 2, kv_heads, size).to(dtype)
    query = torch.randn(length, heads, size).mul(2).to(dtype)
    pages = torch.randperm(100).tolist()
    whole_prompt = [Span(length, length, pages, True)]
    whole = reference_attend(whole_prompt, page_size, CPU)(query, stored, window, None)
    exact = using(PLAIN)(reference_attend(whole_prompt, page_size, CPU))(
        query.double(), stored.double(), window, None
    )
    torch.testing.assert_close(
        whole.double(), exact, atol=1e-5, rtol=2**-8 if dtype is torch.bfloat16 else 0
    )

    decoded = [Span(1, end + 1, pages, True) for end in range(length)]
    assert torch.equal(
        reference_attend(decoded, page_size, CPU)(query, stored, window, None), whole
    )

    cuts = sorted({0, 1, 3, 127, 128, 129, length, *random.sample(range(length), 8)})
    for start, end in itertools.pairwise(cuts):
        stranger = Span(
            random.choice([1, end - start]),
            random.randint(length, 400),
            pages[::-1],
            random.random() < 0.5,
        )
        rows = torch.cat((torch.randn(stranger.queries, heads, size).to(dtype), query[start:end]))
        unwritten = stored.clone()
        unwritten[pages[end // page_size], end % page_size :] = torch.nan
        attend = reference_attend([stranger, Span(end - start, end, pages, True)], page_size, CPU)
        with threads(random.choice([1, 2, 3, 7])):
            assert torch.equal(
                attend(rows, unwritten, window, None)[stranger.queries :], whole[start:end]
            )


@in_both_dtypes
@pytest.mark.usefixtures("each_attention_kernel")
def test_cross_attention(dtype):
    stored = torch.randn(20, 16, 2, 4, 64).to(dtype)
    pages = list(range(20))

    def attend(query):
        return reference_attend([Span(len(query), 300, pages, False)], 16, CPU)(
            query, stored, None, None
        )

    assert_rows_stand_alone(attend, torch.randn(50, 4, 64).to(dtype))


@in_both_dtypes
@pytest.mark.parametrize("size", [7, 64])
def test_an_encoders_attention_with_any_padding(size, dtype):
    parts = torch.randn(4, 150, 3, 2, size).to(dtype)
    assert_rows_stand_alone(lambda parts: attend_to_all(*parts.unbind(2), None), parts)
    lengths = [150, 1, 37, 0]
    padded = attend_to_all(*parts.unbind(2), torch.arange(150) < torch.tensor(lengths)[:, None])
    assert padded.isfinite().all()
    for sequence, length in enumerate(lengths[:-1]):
        alone = attend_to_all(*parts[sequence, None, :length].unbind(2), None)
        assert torch.equal(padded[sequence, :length], alone[0])


@in_both_dtypes
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(5, 2), (5, 0.6), (100, 0.9), (200, 2), (LOW_32, 0.5), (LOW_32, 2)]
)
def test_a_draw_among_tied_logits_whatever_candidates_other_rows_need(top_k, top_p, dtype):
    logits = torch.randn(60, 1001).round().to(dtype)
    shaping = torch.tensor([1.5, top_p]).expand(60, 2)
    counts = torch.stack((torch.full((60,), top_k), torch.randint(LOW_32, (60,))), 1)
    own = None if (top_k, top_p) == (LOW_32, 2) else top_k
    alone = draw_tokens(logits, shaping, counts, own, 0)
    assert len(alone.unique()) > 30
    for candidates in (max(top_k, 64), max(top_k, 256), LOW_32):
        assert torch.equal(draw_tokens(logits, shaping, counts, candidates, 0), alone)
    assert_rows_stand_alone(lambda *rows: draw_tokens(*rows, own, 0), logits, shaping, counts)


ONE_OF_THREE_RANKS = """
import os, sys, torch, torch.distributed as dist
from streamflow.kernels import collectives

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 3), rank=rank, world_size=3)
collectives.group = dist.group.WORLD
terms = torch.randn(3, 40, 64, generator=torch.Generator().manual_seed(0))
for rows in (1, 40):
    total = collectives.all_reduce(terms[rank, :rows].clone())
    assert torch.equal(total, (terms[0] + terms[1] + terms[2])[:rows])
dist.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
"""


@pytest.mark.slow
def test_ranks_are_summed_in_order_for_any_number_of_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = [sys.executable, "-c", ONE_OF_THREE_RANKS]
    ranks = [
        subprocess.Popen([*program, str(rank), tmp_path / "store"], cwd=ROOT) for rank in range(3)
    ]
    assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
