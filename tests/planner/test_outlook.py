"""What `plan` says before the download: each width, named cards, and the first run."""

import json

import pytest
from checks import edit_json
from tiny import save_tiny
from transformers import BertModel, LlamaConfig

import snugfit
from snugfit import InputError
from snugfit.loading.machine import read_machine


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    config = LlamaConfig(num_hidden_layers=4, dtype="bfloat16", max_position_embeddings=20_000)
    config.save_pretrained(folder := tmp_path_factory.mktemp("large"))
    return folder


def test_each_row_of_a_comparison_is_the_plan_at_that_width(large):
    options = {"hardware": "cpu=2GiB,disk=0", "cache_bits": "none", "method": "rtn"}
    rows = {each["option"]: each for each in snugfit.plan(large, compare=True, **options).to_dict()["choices"]}
    assert [*rows] == ["none", "8", "6", "5", "4", "3", "2"]
    assert (rows["none"]["fits"], rows["none"]["tokens_per_second"], rows["4"]["fits"]) == (False, None, True)
    assert rows["6"]["typical_kl"] < rows["4"]["typical_kl"] < rows["3"]["typical_kl"]
    alone, longest = snugfit.plan(large, bits=4, **options), rows["4"]["longest_context"]
    assert rows["4"]["weight_bytes"] == alone.anatomy.weight_bytes
    assert rows["4"]["tokens_per_second"] == pytest.approx(alone.tokens_per_second, rel=1e-3)
    assert [snugfit.plan(large, bits=4, context=n, **options).fits for n in (longest, 2 * longest)] == [True, False]


def test_the_command_shows_the_comparison_and_the_first_run(llama, cli):
    assert "Typical KL" in cli("plan", llama, "--compare").out
    assert "of disk" in cli("plan", llama, "--bits", 4, "--method", "rtn").out
    before = snugfit.plan(llama, bits=4, method="rtn").first_run
    assert before.disk_bytes == snugfit.load(llama, bits=4, method="rtn").snugfit_plan.anatomy.weight_bytes
    assert snugfit.plan(llama, bits=4, method="rtn").first_run.disk_bytes == 0
    snugfit.load(llama, bits=4, method="rtn", group_size=32)
    first, second = (line.split()[1:] for line in cli("cache", "list").out.splitlines()[1:3])
    assert {"32", "64"} <= {*first} ^ {*second}
    assert "downloads" in json.loads(cli("cache", "list", "--json").out)


def test_cards_are_known_by_name(large):
    machine = read_machine("2xA100-40, RTX 4090,cpu=64GiB")
    assert machine.sizes == {"cuda:0": 40e9, "cuda:1": 40e9, "cuda:2": 24e9, "cpu": 2**36}
    assert [*read_machine("8x910b").sizes] == [f"npu:{index}" for index in range(8)]
    assert [*read_machine("910B").sizes, *read_machine("16GB").sizes] == ["npu:0", "cpu"]
    slow, fast = (snugfit.plan(large, hardware=card).tokens_per_second for card in ("l4", "rtx4090"))
    assert 2 * slow < fast
    with pytest.raises(InputError, match=r"Choose from a100-40, a100-80\."):
        read_machine("a100")


def test_an_embedding_model_is_refused_as_one(tmp_path):
    save_tiny(pooled := tmp_path / "pooled")
    (pooled / "1_Pooling").mkdir()
    (pooled / "1_Pooling" / "config.json").write_text("{}")
    BertModel.config_class().save_pretrained(tmp_path / "bert")
    edit_json(tmp_path / "bert" / "config.json", architectures=["BertForMaskedLM"])
    for folder in tmp_path.glob("[pb]*"):
        with pytest.raises(InputError, match="an embedding model or an encoder"):
            snugfit.plan(folder)
