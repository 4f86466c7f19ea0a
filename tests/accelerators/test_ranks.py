import pytest
from meshes import MESHES, check_logits, check_training, training_job
from ranks import on_ranks
from tiny import save_tiny

import snugfit


@pytest.mark.full
def test_each_axis_on_a_device_each_follows_one_process(several, tmp_path, pairs):
    save_tiny(dense := tmp_path / "dense", num_hidden_layers=2, head_dim=32, tie_word_embeddings=True)
    packed = snugfit.quantize(dense, tmp_path / "packed", device="cpu", group_size=32).path
    options = {"device": several, "offload": "cpu"}
    trained = [
        training_job(model, pairs, tmp_path / f"{task}-{name}", task=task, **options, **mesh)
        for model, task in ((dense, "full"), (packed, "lora"))
        for name, mesh in MESHES.items()
    ]
    job = {"verb": "load", "model": packed, "context": 64, "batch": 2, "device": several}
    loaded = [job | {"output": tmp_path / name} | MESHES[name] for name in ("tp", "pp")]
    save_tiny(tmp_path / "experts", "qwen3_moe", num_hidden_layers=1)
    loaded.append(job | {"model": tmp_path / "experts", "output": tmp_path / "experts-tp", "tp": 2})
    on_ranks(2, [*trained, *loaded])
    assert [check_logits(job, 2) for job in loaded] == ["captured"] * 3
    for job in trained:
        plan = check_training(job, device=f"{several}:0")["plan"]
        assert [rank["device"] for rank in plan["ranks"]] == [f"{several}:0", f"{several}:1"]


def test_ranks_of_its_own_stay_within_their_plan(several, eight_blocks, pairs, tmp_path):
    devices = f"{several}:1,{several}:0"
    result = snugfit.train(eight_blocks, pairs, tmp_path / "out", steps=2, batch=2, device=devices, shard=True)
    for stage in result.plan.accelerators:
        assert result.measured_peak_bytes[stage.name] <= stage.peak_bytes
        assert stage.memory.weights < 0.6 * result.plan.anatomy.weight_bytes
