"""The C products of eight-bit and four-bit weights, which round activations to eight bits."""

import pytest
import torch
from torch.nn import functional as F

from streamflow.kernels import huge_pages, native
from streamflow.kernels.choice import PLAIN, using
from streamflow.kernels.experts import pack_experts
from streamflow.kernels.linear import pack_linear
from streamflow.kernels.quantized import maybe_quantize
from streamflow.kernels.rowwise import gated_silu

pytestmark = pytest.mark.skipif(
    not native.can_multiply(torch.ones(1)), reason="it needs the C kernels and AVX2"
)
in_both_sizes = pytest.mark.parametrize("quantization", ["int8", "int4"])
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def relative_error(ours, exact):
    return (ours - exact).norm() / exact.norm()


@in_both_sizes
@in_both_dtypes
@pytest.mark.parametrize(("outputs", "depth"), [(1, 1), (32, 64), (70, 600), (33, 7)])
def test_a_product_is_exact_for_the_rounded_operands(outputs, depth, dtype, quantization):
    weight = (torch.randn(outputs, depth) / depth**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype)
    matrix = maybe_quantize(weight, quantization)
    product = pack_linear(weight, bias, quantization)
    for rows in (*range(8), 100):
        x = torch.randn(rows, depth).to(dtype)
        operands = (matrix.rounded_inputs(x), matrix.rounded_weights(), bias)
        exact = F.linear(*(each.double() for each in operands))
        rtol = 2**-8 if dtype is torch.bfloat16 else 0
        torch.testing.assert_close(product(x).double(), exact, atol=1e-5, rtol=rtol)
    if dtype is torch.float32:
        torch.testing.assert_close(using(PLAIN)(product)(x), product(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.009), ("int4", 0.08)])
@pytest.mark.parametrize("inputs", ["normal", "positive", "outliers", "outliers of small weight"])
def test_a_product_is_near_that_of_the_original_weights(inputs, quantization, bound):
    weight = torch.randn(500, 256) * torch.logspace(-3, 3, 500)[:, None]
    x = torch.randn(40, 256)
    if inputs == "positive":
        x = x.abs() + 1
    if inputs.startswith("outliers"):
        x[:, ::50] *= 20
    if inputs.endswith("small weight"):
        weight[:, ::50] /= 20
    sizes = weight.norm(dim=1)
    ours = pack_linear(weight, None, quantization)(x)
    assert relative_error(ours / sizes, F.linear(x, weight) / sizes) < bound


@in_both_sizes
def test_zeros_stay_zero_and_a_nan_spoils_only_its_own_row(quantization):
    weight = torch.randn(40, 100)
    weight[3] = weight[:, 5] = 0
    x = torch.randn(4, 100)
    x[1] = 0
    x[2, 70] = torch.nan
    x[3, 0] = torch.inf
    out = pack_linear(weight, None, quantization)(x)
    assert out[0].isfinite().all() and out[0, 3] == 0
    assert not out[1].any()
    assert not out[2:].isfinite().any()


@in_both_sizes
@in_both_dtypes
def test_a_mixture_is_the_sum_of_its_experts_products(dtype, quantization):
    gate_up = (torch.randn(5, 2 * 72, 136) / 11).to(dtype)
    down = (torch.randn(5, 136, 72) / 8).to(dtype)
    x = torch.randn(11, 136).to(dtype)
    shares, chosen = torch.rand(11, 5).topk(2)
    outputs = [
        pack_linear(lower, None, quantization)(gated_silu(pack_linear(up, None, quantization)(x)))
        for up, lower in zip(gate_up, down, strict=True)
    ]
    own = torch.stack(outputs, 1)[torch.arange(11)[:, None], chosen]
    expected = (own * shares[..., None]).sum(1).to(dtype)
    mix = pack_experts(gate_up, down, quantization)
    torch.testing.assert_close(mix(x, chosen, shares), expected)
    # In torch, the activations are not rounded.
    assert relative_error(using(PLAIN)(mix)(x, chosen, shares), expected) < 0.02


def test_tensors_in_huge_pages_are_aligned_and_do_not_overlap():
    sizes = [3, 0, 1000, 9 << 20, 9 << 20, 17 << 20, 15 << 20, 5]
    tensors = [huge_pages.empty((size,), torch.uint8).fill_(n) for n, size in enumerate(sizes)]
    for n, (tensor, size) in enumerate(zip(tensors, sizes, strict=True)):
        assert tensor.shape == (size,) and tensor.data_ptr() % 64 == 0
        assert (tensor == n).all()
