"""Builds the C extension. If that fails, the plugin still installs and reports what is missing."""

import sys
from glob import glob

from setuptools import Extension, setup

native = Extension(
    "meshcore_shm._native",
    sources=sorted(glob("csrc/*.c")),
    depends=sorted(glob("csrc/*.h")),
    # No -march: the vector code is chosen at run time. No -ffast-math: the order of sums is fixed.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(
    ext_modules=[native] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
