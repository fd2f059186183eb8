"""The AMX product, over a software model of the tile instructions."""

import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from streamflow.kernels import library, native
from streamflow.kernels.cpu import Instructions, has_native_bfloat16
from streamflow.kernels.linear import pack_linear
from streamflow.layers import Conv1d

pytestmark = pytest.mark.skipif(
    not (library.kernels and has_native_bfloat16() and shutil.which("gcc")),
    reason="it needs AVX-512 BF16 and gcc",
)


class EmulatedKernels:
    """The C kernels of a processor that has AMX."""

    def __init__(self, emulation):
        self._emulation = emulation
        self.instructions = Instructions.AMX
        self.swaps_pairs = ctypes.c_bool.in_dll(emulation, "swaps_pairs")
        self.swaps_pairs.value = False

    def use_instructions(self, limit):
        library.kernels.use_instructions(min(limit, Instructions.BF16))
        self.instructions = limit
        return limit

    def product(self, *arguments):
        if self.instructions < Instructions.AMX:
            library.kernels.product(*arguments)
        else:
            with_no_gap = (*arguments, 0, 0)[:13]
            self._emulation.emulated_product(*map(ctypes.c_ssize_t, with_no_gap))


@pytest.fixture(scope="module")
def emulation(tmp_path_factory):
    built = tmp_path_factory.mktemp("amx") / "emulated.so"
    includes = [
        f"-I{folder}"
        for folder in (Path(library.__file__).with_name("csrc"), sysconfig.get_path("include"))
    ]
    source = Path(__file__).with_name("emulated_amx.c")
    subprocess.run(
        ["gcc", "-O2", "-fopenmp", "-fPIC", "-shared", *includes, source, "-o", built], check=True
    )
    return ctypes.CDLL(built)


@pytest.fixture
def amx(emulation, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(native, "kernels", EmulatedKernels(emulation))
    yield native.kernels
    library.choose_instructions(library.kernels)


def product_in_tile_order(x, weight, bias):
    """Thirty-two values of depth at a time, of which the even and the odd are summed apart."""
    x, weight = (F.pad(each.float(), (0, -each.shape[1] % 32)) for each in (x, weight))
    total = torch.zeros(len(x), len(weight))
    for start in range(0, x.shape[1], 32):
        sides = torch.zeros(2, *total.shape)
        for i in range(start, start + 32):
            sides[i % 2] += x[:, i, None] * weight[:, i]
        total += sides[0] + sides[1]
    return (total + bias).bfloat16()


@pytest.mark.parametrize(("outputs", "depth"), [(1, 2), (32, 64), (70, 600), (33, 4700)])
def test_a_product_has_the_same_bits_at_every_number_of_rows(amx, outputs, depth):
    x, weight, bias = (
        torch.randn(shape).bfloat16() for shape in ((260, depth), (outputs, depth), (outputs,))
    )
    expected = product_in_tile_order(x, weight, bias)
    product = pack_linear(weight, bias)
    for rows in (0, 1, 15, 16, 17, 32, 33, 129, 260):
        assert torch.equal(product(x[:rows]), expected[:rows])


@pytest.mark.parametrize(("channels", "stride", "dilation"), [(6, 1, 1), (6, 2, 3), (40, 1, 2)])
def test_a_convolution(amx, channels, stride, dilation):
    x, weight, bias = (
        torch.randn(shape).bfloat16() for shape in ((90, channels), (35, channels, 7), (35,))
    )
    windows = x.unfold(0, 6 * dilation + 1, stride)[:, :, ::dilation]
    expected = product_in_tile_order(windows.mT.flatten(1), weight.mT.flatten(1), bias)
    assert torch.equal(Conv1d(weight, bias, stride=stride, dilation=dilation)(x[None])[0], expected)


def test_it_is_used_only_if_it_passes_the_check_at_start_up(amx, caplog):
    assert library.choose_instructions(amx) == amx.instructions == Instructions.AMX
    assert not caplog.text
    amx.swaps_pairs.value = True
    assert library.choose_instructions(amx) == amx.instructions == Instructions.BF16
    assert "The AMX kernel failed its check" in caplog.text
