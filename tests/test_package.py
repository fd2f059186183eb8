import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from streamflow import Audio
from tests.helpers import ROOT

FOLDERS = {
    "streamflow": "streamflow",
    "models": "streamflow_models",
    "topologies": "streamflow_topologies",
}


@pytest.mark.slow
def test_a_wheel_built_with_no_compiler_has_every_file_and_speaks_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "README.md", "setup.py"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, env=os.environ | {"CC": "false"}, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected <= set(wheel.namelist())
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == set(
            FOLDERS.values()
        )
        wheel.extractall(site := tmp_path / "site")

    program = (
        "import streamflow_models as m, streamflow.cli as c; "
        f"assert m.__file__.startswith('{site}'); c.main()"
    )
    command = [sys.executable, "-c", program, "say", "Hello there.", "--out", "hello.wav"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert Audio.read(tmp_path / "hello.wav").samples.std() > 0.02


def test_a_client_program_does_not_import_torch():
    program = "import sys, streamflow, streamflow.cli; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
        == "False\n"
    )
