import shutil
import sys

import pytest
import torch
from torch.nn import functional as F

from streamflow.kernels import native
from streamflow.kernels.attention import Span, plainly
from streamflow.kernels.cpu import widest_vectors
from streamflow.kernels.experts import pack_experts
from streamflow.kernels.linear import fits_in_half, pack_linear
from streamflow.kernels.rowwise import gated_silu, rms_norm, rotate_halves, snake, tanh_gelu, top_k
from tests.sync_guard import no_host_sync

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def seeded():
    torch.manual_seed(0)


def assert_twins_agree(function, *arguments):
    with no_host_sync():
        portable = function(*arguments)
    torch.testing.assert_close(function(*arguments), portable, atol=2e-6, rtol=2e-6, equal_nan=True)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="they need gcc and its OpenMP")
def test_the_c_kernels_are_built():
    assert native.takes(torch.ones(1))


@pytest.mark.parametrize(("rows", "size"), [(1, 2), (3, 70), (300, 64)])
def test_rowwise_kernels(rows, size):
    heads = (torch.randn(rows, 7, size) * 3)[:, 1:4]
    assert_twins_agree(rms_norm, heads, torch.randn(size), 1e-5)
    assert_twins_agree(rms_norm, heads * 0, torch.randn(size), 1e-5)
    assert_twins_agree(rotate_halves, heads, torch.rand(rows, 1, size), torch.rand(rows, 1, size))
    assert_twins_agree(gated_silu, heads[:, 0].contiguous())
    for rows_apart in (heads, heads[:, 0], heads[:, 0].T):
        assert_twins_agree(tanh_gelu, rows_apart)
    assert_twins_agree(snake, heads, torch.rand(size) * 3, torch.rand(size))


def test_snake_over_the_whole_range():
    x = torch.cat((torch.linspace(-1, 1, 4001), torch.tensor([torch.nan])))[:, None].expand(-1, 4)
    assert_twins_agree(snake, x, torch.tensor([1, 7, 300, 10_000.0]), torch.ones(4))
    assert snake(torch.ones(1), torch.tensor([1e30]), torch.ones(1)) <= 2


@pytest.mark.parametrize(("rows", "width", "count"), [(1, 1, 1), (3, 8, 8), (17, 2048, 50)])
def test_top_k(rows, width, count):
    x = torch.randn(rows, width)
    for each in (x, x.sort().values, x.sort(descending=True).values):
        assert_twins_agree(top_k, each, count)
    for value in (torch.nan, -torch.inf):  # the indices are used unchecked
        assert sorted(top_k(torch.full((1, width), value), count)[1][0].tolist()) == list(range(count))


def test_silu_and_gelu_over_the_whole_range():
    gate = torch.cat((torch.linspace(-120, 120, 4001), torch.tensor([1e20, -1e20, torch.nan])))
    assert_twins_agree(gated_silu, torch.cat((gate, torch.ones_like(gate)))[None])
    assert_twins_agree(tanh_gelu, gate[None])


@pytest.mark.parametrize("window", [None, 1, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 10), (8, 1, 256)])
def test_decode_attention_across_page_boundaries(heads, kv_heads, size, window):
    stored, lengths = torch.randn(60, 16, 2, kv_heads, size), [1, 15, 16, 17, 200, 700]
    spans = [Span(1, length, (torch.randperm(59) + 1).tolist(), True) for length in lengths]
    query = torch.randn(len(spans), heads + 1, size)[:, :heads]
    assert_twins_agree(plainly(spans, 16, stored.device), query, stored, window, None)


@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_a_packed_linear_is_as_exact_as_float32(stored, vectors, monkeypatch):
    if widest_vectors().startswith("AVX"):
        monkeypatch.setattr("streamflow.kernels.linear.widest_vectors", lambda: vectors)
    weight, bias, x = (torch.randn(70, 600) / 25).to(stored).float(), torch.randn(70), torch.randn(2, 5, 600)
    assert fits_in_half(weight) == (stored != torch.float32)
    assert not fits_in_half(weight * 2**20)
    exact = F.linear(x.double(), weight.double(), bias.double()).float()
    product = pack_linear(weight, bias)
    torch.testing.assert_close(product(x), exact, atol=1e-5, rtol=0)
    torch.testing.assert_close(no_host_sync()(product)(x), exact, atol=1e-5, rtol=0)
    rows = torch.randn(600, 110).T
    together = product(rows)
    for count in range(14):
        torch.testing.assert_close(product(rows[-count or 110 :]), together[-count or 110 :], atol=1e-5, rtol=0)
    with pytest.raises(RuntimeError):
        product(x[..., 1:])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "experts", "each", "width", "inner"), [(1, 9, 3, 36, 12), (70, 4, 4, 64, 32)])
def test_experts(rows, experts, each, width, inner, stored):
    gate_up, down = (
        (torch.randn(experts, *shape) / 6).to(stored).float() for shape in ((2 * inner, width), (width, inner))
    )
    x, (shares, chosen) = torch.randn(rows, width), torch.rand(rows, experts).topk(each)
    gate, up = torch.einsum("reow,rw->reo", gate_up[chosen], x).chunk(2, -1)
    expected = torch.einsum("rewi,rei,re->rw", down[chosen], F.silu(gate) * up, shares)
    mix = pack_experts(gate_up, down)
    torch.testing.assert_close(mix(x, chosen, shares), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(no_host_sync()(mix)(x, chosen, shares), expected, atol=1e-5, rtol=0)


def test_a_linear_falls_back_when_torch_lacks_the_private_operators(monkeypatch):
    monkeypatch.setattr(native, "kernels", None)
    monkeypatch.setattr(torch.ops, "quantized", None)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert pack_linear(torch.ones(2, 3))(torch.ones(1, 3)).tolist() == [[3, 3]]
