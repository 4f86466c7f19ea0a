"""Builds the CPU kernel. Without a compiler the install goes on, and snugfit uses its torch path."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("src/snugfit/kernels/cpu/csrc")


class BuildKernel(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            super().build_extension(ext)
        except CCompilerError:
            self.warn("building the kernel again without OpenMP: it will use one thread")
            ext.extra_compile_args.remove("-fopenmp")
            ext.extra_link_args.remove("-fopenmp")
            super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "snugfit.kernels.cpu._native",
            sources=sorted(str(path) for path in SOURCES.glob("*.cpp")),
            depends=sorted(str(path) for path in SOURCES.glob("*.h")),
            # No contraction: every instruction set must round exactly as the scalar twin does.
            # No traps: loops with comparisons in them may then be vectorized.
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp"],
            extra_link_args=["-fopenmp"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
