"""The one thing that pyproject.toml cannot yet say in a stable way: an extension whose build may
fail.
"""

import contextlib
import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("streamflow/kernels")
NATIVE_KERNELS = Extension(
    "streamflow.kernels._native",
    sorted(map(str, KERNELS.glob("*.c"))),
    depends=sorted(map(str, KERNELS.glob("*.h"))),
    extra_compile_args=[
        "-O3",
        "-fopenmp",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fvisibility=hidden",
    ],
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
    optional=True,
)

NOT_BUILT = """
WARNING: streamflow's C kernels were not built: {error}
On a CPU, steps are slower without them, and a seeded reply can depend on its batch.
They need Linux, GCC 10 or later and Python's headers (on Debian: gcc and python3-dev).
Install those, then install again with `pip install -v --no-cache-dir`, which shows the compiler's errors.
"""


def tell_the_user(message):
    """pip hides what a build that succeeds has printed, so this also goes to pip's own terminal or
    pipe.
    """
    print(message, file=sys.stderr)
    installer = Path(f"/proc/{os.getppid()}/fd/2")
    with contextlib.suppress(OSError):
        # In a plain file, pip would write over it.
        if not installer.is_file() and not installer.samefile("/proc/self/fd/2"):
            with open(os.open(installer, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), "w") as stream:
                print(message, file=stream)


class BuildOrWarn(build_ext):
    def build_extension(self, extension):
        try:
            super().build_extension(extension)
        except Exception as error:
            tell_the_user(NOT_BUILT.format(error=error))
            raise


setup(
    ext_modules=[NATIVE_KERNELS],
    cmdclass={"build_ext": BuildOrWarn},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
