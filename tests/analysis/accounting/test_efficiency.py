"""FLOPs and MFU."""

import pytest

from mindspeed_perf.cli import main
from mindspeed_perf.stacks.flops import peak_tflops
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.simulated_cluster import Job as ClusterJob
from tests.support.synthetic_job import Job, write_run

H100 = {"name": "NVIDIA H100 80GB HBM3"}
LLAMA_3_8B = {
    **{"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "gated_linear_unit": True},
    **{"num_attention_heads": 32, "num_query_groups": 8, "kv_channels": 128},
    **{"seq_length": 4096, "padded_vocab_size": 128256},
}
MODELS = {
    "dense": "",
    "GQA with MTP": "--group-query-attention --num-query-groups 2 --kv-channels 16 --swiglu "
    "--no-bias-swiglu-fusion --mtp-num-layers 1 --position-embedding-type rope --no-rope-fusion",
    "MoE": "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 48 --disable-bias-linear "
    "--moe-shared-expert-intermediate-size 24 --moe-layer-freq [0,1]",
    # Both counts go by the arguments. The job builds plain attention, since MLA needs Transformer Engine.
    "MLA": "--multi-latent-attention --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 12 --v-head-dim 20 "
    "--qk-pos-emb-head-dim 4 --rope-type rope --position-embedding-type rope --no-rope-fusion",
}
NOTE_MEGATRONS_FLOPS = """
from megatron.training import training

def count(args, batch_size, real=training.num_floating_point_operations):
    rank.truth.notes["flops_per_sample"] = real(args, 1)
    return real(args, batch_size)

training.num_floating_point_operations = count
"""


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_flops_agree_with_what_megatron_logs(cluster, model):
    flags = f"--num-layers 2 --global-batch-size 2 --eval-iters 0 {MODELS[model]}"
    outcome = cluster.run(ClusterJob(flags=flags, steps=2, hook=NOTE_MEGATRONS_FLOPS))
    report = report_json(outcome.run)
    megatrons = outcome.truths[0].notes["flops_per_sample"] * report["samples_per_second"] / 1e12
    assert report["tflops_per_device"] == pytest.approx(megatrons, rel=0.01)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA GB200", 2500),
        ("Ascend910B4-1", 246),
        *((name, None) for name in ("Ascend910B", "Ascend910B2C", "NVIDIA RTX A1000", "NVIDIA GH200 480GB")),
    ],
)
def test_a_devices_peak_goes_by_whole_words(name, peak):
    assert peak_tflops(name) == peak


def llama(folder, device=H100, **arguments):
    write_run(folder, Job(dp=2, steps=6, forward_ms=200, device=device, arguments=arguments))
    edit_lines(folder, "run", lambda line: line.update(model=LLAMA_3_8B))
    return folder


def test_mfu_names_its_peak_and_the_user_can_give_another(tmp_path):
    report = report_json(llama(tmp_path))
    # 7.5 billion weights outside the embedding, and half of the attention's square.
    per_token = 6 * (7.505e9 + 32 * 4096 * 4096)
    assert report["tflops_per_device"] == pytest.approx(
        report["tokens_per_second"] * per_token / 4e12, rel=0.001
    )
    assert report["mfu_fraction"] == pytest.approx(report["tflops_per_device"] / 989)
    assert "of 989 (the bf16 peak of NVIDIA H100 80GB HBM3)" in report_text(tmp_path)
    given = report_json(tmp_path, "--peak-tflops", "500")
    assert given["mfu_fraction"] == pytest.approx(report["tflops_per_device"] / 500)


def test_an_unknown_or_mixed_device_gets_no_mfu(tmp_path):
    unknown, mixed = llama(tmp_path / "unknown", {"name": "Future"}), llama(tmp_path / "mixed")
    edit_lines(mixed, "run", lambda line: line["device"].update(name="NVIDIA H20"), rank="00002")
    for folder in (unknown, mixed):
        report = report_json(folder)
        assert report["mfu_fraction"] is report["peak_tflops"] is None and report["tflops_per_device"] > 0
        assert "--peak-tflops" in report_text(folder)


def test_it_says_when_flops_are_overstated_and_counts_none_for_other_layers(tmp_path):
    lora = llama(tmp_path / "lora", lora_target_modules=["linear_qkv"])
    assert report_json(lora)["flops_overstated_by"] == ["--lora-target-modules"]
    assert "too high" in report_text(lora)
    assert report_json(llama(tmp_path / "mamba", is_hybrid_model=True))["tflops_per_device"] is None


@pytest.mark.parametrize("peak", ["0", "-1", "nan", "inf", "fast"])
def test_a_bad_peak_is_refused(tmp_path, capsys, peak):
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path), "--peak-tflops", peak])
    assert "is not a number of TFLOPS above 0" in capsys.readouterr().err
