"""Missing C kernels are reported, by the install and by the start."""

import os
import shutil
import subprocess
import sys

import pytest

from streamflow.kernels import library
from tests.helpers import ROOT, run_command

pytestmark = pytest.mark.skipif(
    library.kernels is None, reason="the C kernels cannot be built here"
)


@pytest.fixture
def source(tmp_path):
    """A checkout in which nothing has been built."""
    for folder in ("streamflow", "models", "topologies"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "README.md", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


@pytest.mark.slow
def test_a_failed_build_is_reported_by_pip_and_at_start_up(source):
    site = source / "site"
    install = [
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        source,
    ]
    installed = run_command(
        *install, command=[sys.executable, "-m", "pip"], env=os.environ | {"CC": "false"}
    )
    assert installed.returncode == 0
    assert installed.stderr.count("streamflow's C kernels were not built") == 1

    started = run_command(
        "say",
        "Hi.",
        "--out",
        source / "hi.wav",
        cwd=site,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert started.returncode == 0
    assert started.stderr.count("The C kernels are not in use: they were not built") == 1
    assert "python3-dev" in started.stderr


def test_a_build_that_cannot_be_loaded_is_reported(source):
    (source / "streamflow/kernels/_native.abi3.so").write_bytes(b"cut short")
    program = "from streamflow.kernels import library; print(library.kernels, library.warning)"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=source, text=True)
    assert printed.startswith("None The C kernels are not in use: they cannot be loaded")


def test_a_build_from_other_sources_is_not_used(monkeypatch):
    assert library.load() == (library.kernels, None)
    monkeypatch.delattr(library.kernels, "INTERFACE")
    kernels, warning = library.load()
    assert kernels is None
    assert "built from another version of the sources" in warning
