"""The one thing that pyproject.toml cannot yet say in a stable way: an extension whose build may fail."""

from setuptools import Extension, setup

NATIVE_KERNELS = Extension(
    "streamflow.kernels._native",
    [f"streamflow/kernels/_{name}.c" for name in ("native", "attention", "dense", "products", "blocks")],
    depends=["streamflow/kernels/_native.h", "streamflow/kernels/_products.h"],
    extra_compile_args=["-O3", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden"],
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[NATIVE_KERNELS], options={"bdist_wheel": {"py_limited_api": "cp311"}})
