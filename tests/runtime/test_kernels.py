import shutil
import sys

import pytest
import torch
from torch.nn import functional as F

from streamflow.kernels import native
from streamflow.kernels.attention import AttentionPlan, Span
from streamflow.kernels.linear import fits_in_half, pack_linear
from streamflow.kernels.rowwise import gated_silu, rms_norm, rotate_halves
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


def test_silu_over_the_whole_range():
    gate = torch.cat((torch.linspace(-120, 120, 4001), torch.tensor([1e20, -1e20, torch.nan])))
    assert_twins_agree(gated_silu, torch.cat((gate, torch.ones_like(gate)))[None])


@pytest.mark.parametrize("window", [None, 1, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 10), (8, 1, 256)])
def test_decode_attention_across_page_boundaries(heads, kv_heads, size, window):
    stored, lengths = torch.randn(60, 16, 2, kv_heads, size), [1, 15, 16, 17, 200, 700]
    spans = [Span(1, length, (torch.randperm(59) + 1).tolist(), True) for length in lengths]
    query = torch.randn(len(spans), heads + 1, size)[:, :heads]
    assert_twins_agree(AttentionPlan(spans, 16, stored.device).run, query, stored, window)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_a_packed_linear_is_as_exact_as_float32(stored):
    weight, bias, x = (torch.randn(70, 600) / 25).to(stored).float(), torch.randn(70), torch.randn(2, 5, 600)
    assert fits_in_half(weight) == (stored != torch.float32)
    assert not fits_in_half(weight * 2**20)
    exact = F.linear(x.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(pack_linear(weight, bias)(x), exact, atol=1e-5, rtol=0)


def test_a_linear_falls_back_when_torch_lacks_the_private_operators(monkeypatch):
    monkeypatch.setattr(torch.ops, "quantized", None)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert pack_linear(torch.ones(2, 3))(torch.ones(1, 3)).tolist() == [[3, 3]]
