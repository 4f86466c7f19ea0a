"""What can be known of the vendors' paths without their devices."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from checks import command, relative_error

import snugfit
from snugfit.backends import copies, cuda_kernels
from snugfit.backends.registry import backend_for
from snugfit.kernels import dispatch, reference
from snugfit.kernels.cpu import native
from snugfit.kernels.verification import random_inputs, random_weight
from snugfit.offload.device_loader import DeviceLoader
from snugfit.spec.scheme import Scheme

SOURCE = Path(snugfit.__file__).parent
VENDOR_WORDS = re.compile(r"cuda|nvidia|nccl|cublas|tinygemm|(?<![a-z])(npu|xpu|mps|cann|hccl)s?(?![a-z])|ascend", re.I)


def test_no_source_file_is_over_400_lines():
    lengths = {path.name: len(path.read_text().splitlines()) for path in SOURCE.rglob("*.py")}
    assert {name: lines for name, lines in lengths.items() if lines > 400} == {}


def test_only_the_backends_name_a_vendor():
    texts = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}
    texts["spec/targets.py"] = texts["spec/targets.py"].replace('"vllm-ascend"', "", 1)  # a program that users name
    naming = {name for name, text in texts.items() if VENDOR_WORDS.search(text)}
    assert naming == {
        f"backends/{name}.py" for name in ("cuda", "cuda_kernels", "npu", "npu_kernels", "generic", "registry", "cards")
    }


@pytest.fixture
def tinygemm(monkeypatch):
    """torch's two GPU operators on the host. The packed shape is from torch's meta kernel; the order is arbitrary."""
    pack = torch._convert_weight_to_int4pack

    def order(inner):
        return torch.randperm(128 * inner, generator=torch.Generator().manual_seed(0))

    def fake_pack(pairs, inner):
        assert pairs.is_contiguous()
        shape = pack(pairs.to("meta"), inner).shape
        codes = torch.stack([pairs >> 4, pairs & 15], -1).view(shape[0], 8, shape[1], -1)
        blocks = codes.transpose(1, 2).flatten(2)[..., order(inner)]
        return (blocks[..., ::2] | blocks[..., 1::2] << 4).view(torch.int32).view(shape)

    def fake_multiply(x, words, group, grids):
        shape = len(x), 8 * len(words)
        assert x.dtype == grids.dtype == torch.bfloat16
        assert all(tensor.is_contiguous() for tensor in (x, words, grids))
        assert group in (32, 64, 128, 256)
        assert grids.shape == (x.shape[1] / group, shape[1], 2)
        pairs = words.flatten(2).view(torch.uint8)
        blocks = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2)[..., order(2 * words.shape[3]).argsort()]
        codes = blocks.unflatten(2, (8, -1)).transpose(1, 2).reshape(shape[1], -1)
        # torch's kernel for the CPU does the same arithmetic from a layout of its own.
        return torch._weight_int4pack_mm_for_cpu(
            x, torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1), group, grids
        )

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", fake_pack)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", fake_multiply)
    yield cuda_kernels.Tinygemm(backend_for("cuda").is_out_of_memory)
    cuda_kernels._positions.cache_clear()


@pytest.mark.parametrize(("cols", "group"), [(256, 64), (192, 64), (96, 32), (512, 256), (128, 0)])
@pytest.mark.parametrize("calibrated", [False, True])
def test_tinygemms_operands_follow_its_contract(tinygemm, cols, group, calibrated):
    scheme, loader = Scheme(4, group, not calibrated, calibrated), DeviceLoader(torch.device("cpu"), 4096)
    assert tinygemm.accepts(scheme, cols, torch.bfloat16)
    assert loader.trial(tinygemm, scheme, cols, torch.bfloat16) is None
    stored = random_weight(scheme, 75, cols)
    weight = loader.copy_of(stored, tinygemm, torch.bfloat16)
    for x in (random_inputs(2, cols), random_inputs(100, cols)):
        assert relative_error(weight.matmul(x.bfloat16(), None), reference.matmul(x, stored, None)) < 0.01


@pytest.mark.parametrize(
    ("scheme", "cols", "dtype"),
    [
        (Scheme(3), 256, "bfloat16"),
        (Scheme(4), 256, "float16"),
        (Scheme(4, 128), 576, "bfloat16"),
        (Scheme(4, 0), 1024, "bfloat16"),
    ],
)
def test_tinygemm_leaves_the_rest_to_triton(tinygemm, scheme, cols, dtype):
    assert not tinygemm.accepts(scheme, cols, getattr(torch, dtype))


def test_the_hosts_kernel_must_earn_trust_too(monkeypatch):
    if dispatch.vector_kernel() is None:
        pytest.skip("no vector kernel")
    monkeypatch.setattr(native, "matmul", lambda x, weight, *_: x.new_zeros(len(x), weight.rows))
    monkeypatch.setattr(dispatch, "_trusted", dispatch._trusted.__wrapped__)
    weight, x = random_weight(Scheme(4), 32, 64), random_inputs(2, 64)
    with pytest.warns(UserWarning, match="kernel failed"):
        assert torch.equal(dispatch.matmul(x, weight), reference.matmul(x, weight, None))


def test_running_out_of_memory_is_not_taken_for_a_broken_peer_copy(monkeypatch):
    def probe(message):
        def to(tensor, device):
            if device == "npu:1":
                raise RuntimeError(message)
            return tensor

        monkeypatch.setattr(torch.Tensor, "to", to)
        return copies.peer_fault("npu:0", "npu:1")

    assert probe("no peer access") == "a direct copy raised: no peer access"
    with pytest.raises(RuntimeError, match="207001"):
        probe("aclrtMemcpyAsync failed, error code is 207001")


def test_a_missing_torch_npu_is_named(llama):
    if backend_for("npu").module is not None:
        pytest.skip("torch_npu is installed")
    with pytest.raises(snugfit.InputError, match="torch_npu is not installed"):
        snugfit.plan(llama, device="npu")


@pytest.mark.parametrize(
    ("error", "version", "device", "code", "advice"),
    [
        ("libhccl.so: cannot open shared object file", torch.__version__, "auto", 0, "CANN is missing"),
        ("undefined symbol: _ZN2at4_ops", "2.1.0.post8", "npu", 2, "is made for torch 2.1.0, but torch is"),
    ],
)
def test_a_broken_torch_npu_is_explained(llama, tmp_path, error, version, device, code, advice):
    """Installed as the real one is, so that a plain `import torch` would fail."""
    (tmp_path / "torch_npu.py").write_text(f"raise ImportError({error!r})")
    (metadata := tmp_path / "torch_npu-0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: torch_npu\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command("plan", llama, "--device", device), env=environment, capture_output=True, text=True)
    assert (done.returncode, advice in done.stderr) == (code, True), done.stderr


def test_the_device_check_passes_on_the_host(cli):
    result = cli("devices", "--check")
    assert result.code == 0, result.out
    assert re.search(r"cpu +tiny model, from disk +ok", result.out)
