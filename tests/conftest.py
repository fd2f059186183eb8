import ctypes
import gc
import os
import sys

import pytest
import torch

import tests.gpu.interpreter


def pytest_addoption(parser):
    parser.addoption(
        "--golden",
        metavar="DIR",
        help="another folder of golden cases, for the one family being tested",
    )


def pytest_configure():
    """With a test process for each core, more threads only get in each other's way."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def free_memory():
    """Models sit in reference cycles, and a run's worth of them would take gigabytes."""
    yield
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def pytest_collection_finish():
    """Or each full collection would walk all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(20_000)


def golden_of(module, config):
    """A family's test module has its class `Golden`, and its usual folder `TINY`."""
    return module.Golden(config.getoption("golden") or module.TINY)


def pytest_generate_tests(metafunc):
    if {"golden", "case"} <= set(metafunc.fixturenames):
        metafunc.parametrize("case", golden_of(metafunc.module, metafunc.config).cases)


@pytest.fixture(scope="module")
def golden(request):
    return golden_of(request.module, request.config)


def pytest_itemcollected(item):
    if "gpu" in item.fixturenames:
        item.add_marker("on_gpu")


@pytest.fixture(scope="session")
def omni(tmp_path_factory):
    from tests.models.omni_fixtures import Reference

    return Reference(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="session")
def orpheus(tmp_path_factory):
    from tests.models.orpheus_fixtures import Reference

    return Reference(tmp_path_factory.mktemp("orpheus"))


@pytest.fixture(scope="session")
def small_vjepa2(tmp_path_factory):
    import transformers

    from tests.models.omni_fixtures import randomise

    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.VJEPA2Config(
        crop_size=64, **sizes, **{f"pred_{key}": size for key, size in sizes.items()}
    )
    randomise(model := transformers.VJEPA2Model(config).eval())
    model.save_pretrained(folder := tmp_path_factory.mktemp("vjepa2"))
    model.name_or_path = str(folder)
    return model


@pytest.fixture
def stand_in():
    from tests.gpu.stand_in import StandIn

    with StandIn() as gpu:
        yield gpu


@pytest.fixture
def gpu(request):
    """The name of a device on which the GPU code runs: a real one if there is one, else the
    stand-in's.
    """
    if tests.gpu.interpreter.DEVICE.type == "cpu":
        request.getfixturevalue("stand_in")
    return str(tests.gpu.interpreter.DEVICE)
