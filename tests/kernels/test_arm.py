"""The NEON kernel, cross-compiled and run in an emulator."""

import shutil
import subprocess
from pathlib import Path

import pytest

import snugfit

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SOURCES = Path(snugfit.__file__).parent / "kernels" / "cpu" / "csrc"

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="needs Debian's g++-aarch64-linux-gnu and qemu-user"
)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "twin"
    sources = [Path(__file__).parents[1] / "arm" / "twin.cpp"]
    sources += [SOURCES / f"{name}.cpp" for name in ("neon", "scalar", "matmul", "stream", "reads", "team")]
    sources += [SOURCES / f"{name}.cpp" for name in ("reversed", "dequantize", "causal_attention")]
    flags = "-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-static", f"-I{SOURCES}"
    subprocess.run([COMPILER, *flags, *sources, "-o", program], check=True)
    return lambda processor: subprocess.check_output([EMULATOR, "-cpu", processor, program], text=True)


def test_neon_equals_the_scalar_twin(twin):
    assert twin("neoverse-n1") == "0 of 1018 cases differ\n"


def test_a_processor_without_dot_products_is_told_apart(twin):
    assert twin("cortex-a53") == "unsupported\n"
