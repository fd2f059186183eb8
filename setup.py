"""Builds the optional C kernels, which pyproject.toml cannot yet describe in a stable way."""

import contextlib
import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("streamflow/kernels/csrc")
NATIVE_KERNELS = Extension(
    "streamflow.kernels._native",
    sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=[
        "-O3",
        "-fopenmp",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fvisibility=hidden",
    ],
    libraries=["m"],
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
    optional=True,
)

NOT_BUILT = """
WARNING: streamflow's C kernels were not built: {error}
On a CPU, steps are slower without them, and a seeded reply can depend on its batch.
They need Linux, GCC 10 or later and Python's headers (on Debian: gcc and python3-dev).
Install those, then install again with `pip install -v --no-cache-dir`, \
which shows the compiler's errors.
"""


def warn_user(message):
    """Prints to pip's own stderr too, since pip hides the output of a build that succeeds."""
    print(message, file=sys.stderr)
    pip_stderr = Path(f"/proc/{os.getppid()}/fd/2")
    with contextlib.suppress(OSError):
        # In a plain file, pip would write over the message.
        if pip_stderr.is_file() or pip_stderr.samefile("/proc/self/fd/2"):
            return
        descriptor = os.open(pip_stderr, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        with open(descriptor, "w") as stream:
            print(message, file=stream)


class BuildOrWarn(build_ext):
    def build_extension(self, extension):
        try:
            super().build_extension(extension)
        except Exception as error:
            warn_user(NOT_BUILT.format(error=error))
            raise


setup(
    ext_modules=[NATIVE_KERNELS],
    cmdclass={"build_ext": BuildOrWarn},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
