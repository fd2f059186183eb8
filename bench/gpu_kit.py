"""Fills .kit/ with what `gpu_check.py` needs on a machine that has Python 3.12, torch, Triton and
transformers alone.

Each package has the version that is installed here, and so has been tested.
"""

import argparse
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from streamflow import CheckpointError
from streamflow.topology import load_topology

from .gpu_check import KIT, KIT_PYTHON, ROOT

MAX_BYTES = 64 << 20  # for the kit and the checkout together
THERE = ("torch", "transformers")
FOR_THE_TESTS = ("pytest", "pytest-timeout", "pytest-xdist", "psutil", "snac")
# FlashInfer asks for gigabytes that its paged attention does not import.
FOR_FLASHINFER = (
    "apache-tvm-ffi",
    "click",
    "einops",
    "ninja",
    "nvidia-ml-py",
    "requests",
    "tabulate",
)
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 29)] + [
    "manylinux2014_x86_64",
    "manylinux1_x86_64",
]
UNUSED = (
    "bin/*[!a]",  # all but ninja: the scripts name this machine's Python
    "flashinfer/data/cutlass/*",
    "flashinfer/data/cccl/cub/*",
    "flashinfer/data/cccl/thrust/*",
    "flashinfer_python-*/RECORD",
    "tvm_ffi/3rdparty/libbacktrace",
    "pillow.libs/libavif*",
    "PIL/_avif.*",
    "onnxruntime/capi/libonnxruntime.so*",  # for C programs
    "onnxruntime/transformers",
    "silero_vad/data/*[!e].onnx",  # all but the sequence model
    "silero_vad/data/*.jit",
    "silero_vad/data/*.safetensors",
)
SMALL_MODULE_BYTES = 32 << 10

CONFIGS = {
    "qwen3_omni": (
        "qwen3_omni",
        "omni",
        {"config.json", "generation_config.json", "preprocessor_config.json"},
    ),
    "orpheus": ("orpheus", "llm", {"config.json"}),
    "snac": ("orpheus", "snac", {"config.json"}),
    "bagel": ("bagel", "bagel", {"config.json", "llm_config.json", "vit_config.json"}),
    "pi05": ("pi05", "pi05", {"config.json"}),
    "vjepa2": ("vjepa2", "vjepa2", {"config.json"}),
}
"""By folder: the shipped topology and checkpoint that it stands for, and its files."""


def with_needs(names):
    """These installed packages, and all that they need."""
    found = set()
    waiting = list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            waiting += [
                need.name
                for need in needs
                if not need.marker or need.marker.evaluate({"extra": ""})
            ]
    return found


def install_wheels(site):
    wanted = with_needs(["streamflow-engine", *FOR_THE_TESTS, *FOR_FLASHINFER]) - {
        "streamflow-engine"
    }
    # pydantic must match its core, and needs recent helpers.
    wanted = wanted - with_needs(THERE) | with_needs(["pydantic"]) | {"flashinfer-python"}
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in sorted(wanted)]
    options = [
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--only-binary=:all:",
        "--python-version",
        KIT_PYTHON,
    ]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", site, *pins], check=True
    )


def prune_flashinfer(site):
    """Keeps the modules that importing it loads, small ones that it may load later, and paged
    attention's sources.
    """
    program = (
        "import flashinfer, json, sys; print(json.dumps([getattr(m, '__file__', '') for m in "
        "sys.modules.values()]))"
    )
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", program]).splitlines()[-1])
    imported = {file.rpartition("site-packages/")[2] for file in loaded if isinstance(file, str)}
    for path in [path for path in (site / "flashinfer").rglob("*") if path.is_file()]:
        name = path.relative_to(site).as_posix()
        if name.startswith("flashinfer/data/csrc/"):
            keep = path.parent.name == "csrc" and path.name.startswith(("batch_prefill", "tvm_ffi"))
        elif name.startswith("flashinfer/data/"):
            keep = True
        else:
            keep = name in imported or (
                path.suffix == ".py" and path.stat().st_size < SMALL_MODULE_BYTES
            )
        if not keep:
            path.unlink()


def pack_site():
    with tempfile.TemporaryDirectory() as folder:
        install_wheels(site := Path(folder))
        prune_flashinfer(site)
        for path in [path for pattern in UNUSED for path in site.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        subprocess.run(["strip", "--strip-debug", *site.glob("av/**/*.so")], check=True)
        # A third smaller than the wheels.
        with tarfile.open(KIT / "site.tar.xz", "w:xz") as archive:
            archive.add(site, ".")


def copy_configs(local):
    for name, (topology, checkpoint, files) in CONFIGS.items():
        try:
            source = (
                local / name
                if (local / name).is_dir()
                else load_topology(topology).fetch(checkpoint, weights=False)
            )
        except CheckpointError as error:
            sys.exit(
                f"{error}\nPut its {', '.join(sorted(files))} in {local / name}, or name another "
                "with CONFIGS=."
            )
        (KIT / "configs" / name).mkdir(parents=True)
        for file in files:
            shutil.copyfile(source / file, KIT / "configs" / name / file)
    (KIT / "configs/vjepa2_ac").mkdir()  # it is published with none, so the family knows its sizes
    (KIT / "configs/vjepa2_ac/config.json").write_text("{}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "configs", type=Path, help="has folders of published configs. The rest come from the Hub"
    )
    arguments = parser.parse_args()
    shutil.rmtree(KIT, ignore_errors=True)
    copy_configs(arguments.configs)
    pack_site()
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = [
        path for path in (*(ROOT / name for name in tracked), *KIT.rglob("*")) if path.is_file()
    ]
    total = sum(path.stat().st_size for path in files)
    print(f"The kit and the checkout take {total / 2**20:.1f} MiB, of {MAX_BYTES >> 20} allowed.")
    sys.exit(total >= MAX_BYTES)


if __name__ == "__main__":
    main()
