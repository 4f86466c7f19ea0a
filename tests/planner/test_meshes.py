"""Plans for several ranks."""

import pytest
from tiny import tiny_config

import snugfit
from snugfit import InputError
from snugfit.planner.shares import rank_plan
from snugfit.spec.sizes import GIB

LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
ODD = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}


def config(folder, **sizes):
    sizes = {"num_hidden_layers": 8, "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"]} | sizes
    tiny_config("llama", dtype="bfloat16", vocab_size=50257, max_position_embeddings=2048, **sizes).save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize(("tp", "reason"), [(2, "5 key heads are split 3 + 2"), (6, "cannot be cut 6 ways")])
def test_parts_cover_each_matrix_once(tmp_path, tp, reason):
    plan = snugfit.plan(config(tmp_path, **ODD), tp=tp, bits=4, hardware="cpu=64GiB")
    assert reason in plan.reason
    parts = [rank_plan(plan, rank, "cpu").anatomy.matrices for rank in range(tp)]
    for whole, *shares in zip(plan.anatomy.matrices, *parts, strict=True):
        assert (sum(share.count for share in shares), max(share.count for share in shares)) == (
            whole.count,
            shares[0].count,
        )
        assert all(share.cut.start % (64 if share.cut.columns else 16) == 0 for share in shares)


def test_ranks_share_the_hosts_limit(tmp_path):
    plan = snugfit.plan(config(tmp_path, **LARGE), pp=2, bits=4, hardware="cpu=2GiB", context=512).to_dict()
    assert [rank["blocks"] for rank in plan["ranks"]] == [4, 4]
    assert sum(rank["peak_bytes"] for rank in plan["ranks"]) <= plan["devices"][0]["peak_bytes"] <= 2 * GIB
    refused = snugfit.plan(tmp_path, pp=4, bits=4, hardware="cpu=1GiB", context=512)
    limit = refused.advice[0].split()[1]
    assert (refused.fits, snugfit.plan(tmp_path, pp=4, bits=4, hardware=limit, context=512).fits) == (False, True)


def test_the_plan_picks_and_explains_a_mesh(tmp_path):
    folder, options = config(tmp_path, **LARGE), {"context": 512, "batch": 32}
    roomy = snugfit.plan(folder, task="lora", hardware="npu:0-3=60GiB", **options)
    assert (roomy.mesh.options(), "is forecast at" in roomy.reason) == ("--dp 4", True)
    cluster = snugfit.plan(folder, task="full", hardware="hosts=2,npu:0-3=8GiB,cpu=64GiB", offload="none", **options)
    assert (cluster.fits, cluster.mesh.size, cluster.mesh.tp * cluster.mesh.pp * cluster.mesh.shards) == (True, 8, 8)
    assert [device.name for device in cluster.devices][3:] == [
        "npu:3",
        "1/npu:0",
        "1/npu:1",
        "1/npu:2",
        "1/npu:3",
        "cpu",
    ]
    assert snugfit.plan(folder, hardware="npu:0-3=60GiB").mesh.options() == "--tp 4"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 16}, "8 blocks, too few for 16 stages. These would work: --dp 16;"),
        ({"tp": 4, "pp": 2, "hardware": "npu:0-3=8GiB"}, "at most the 4 devices.*--tp 2 --pp 2"),
        ({"dp": 4, "task": "lora", "batch": 2}, "raise --batch"),
        ({"tp": 2, "lookup": True}, "work in one process"),
        ({"dp": 0}, "dp must be a whole number"),
        ({"hardware": "hosts=many,cpu=1GiB"}, "hosts must be a whole number"),
    ],
)
def test_an_impossible_mesh_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        snugfit.plan(config(tmp_path, **ODD), **options)


def test_blocks_that_share_more_than_hidden_states_form_no_pipeline(tmp_path):
    tiny_config("gemma3n_text").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="share more than their hidden states"):
        snugfit.plan(tmp_path, pp=2, context=64)
    tiny_config(
        "gemma3n_text",
        num_kv_shared_layers=2,
        layer_types=["full_attention"] * 4,
        activation_sparsity_pattern=[0.9] * 4,
    ).save_pretrained(tmp_path)
    assert not snugfit.plan(tmp_path, tp=2, context=64).anatomy.regions
