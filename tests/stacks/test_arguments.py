import argparse
import enum
import json
import shutil
import subprocess

import pytest

from mindspeed_perf.stacks import arguments, checkout


class Backend(enum.IntEnum):
    flash = 1


def test_numbers_switches_and_choices_are_kept_and_nothing_private():
    parser = argparse.ArgumentParser()
    parser.add_argument("--router", choices=["fast", "slow"], default="fast")
    parser.add_argument("--overwritten", choices=["a"], default="s3cret")
    parser.add_argument("--corpus", choices=["/data/s3cret"], default="/data/s3cret")
    parser.add_argument("--wandb-project", choices=["s3cret"], default="s3cret")
    kept = {"kv_channels": 64, "bias_gelu_fusion": False, "kv_lora_rank": 512, "experts_per_token": 2}
    kept.update(recompute_modules=["mlp"], max_seqlen_per_dp_cp_rank=8, use_wandb_key=True)
    private = {"api_key": 1234, "data_path": ["s3cret"], "anything": "s3cret", "env": {"TOKEN": "s3cret"}}
    private.update(spec=["s3cret.models", "spec"], job_id=77, pins=[1234])
    passing = {"rank": 3, "local_rank": 1, "iteration": 20, "consumed_train_samples": 160, "finetune": True}
    passing.update(master_port=29500, num_floating_point_operations_so_far=1e9, do_valid=True, unset=None)
    converted = {"attention_backend": Backend.flash, "clip": float("inf"), "noop_layers": {3, 0}}
    values = {**vars(parser.parse_args([])), **kept, **private, **passing, **converted}
    stored = json.dumps(arguments.recorded(values, arguments.parser_choices(parser)), allow_nan=False)
    as_json = {"router": "fast", "attention_backend": "flash", "clip": "inf", "noop_layers": [0, 3]}
    assert json.loads(stored) == {**kept, **as_json}


@pytest.mark.parametrize("grouped, groups", [(False, 32), (True, 8)])
def test_query_groups_count_only_where_they_are_used(grouped, groups):
    values = {"num_layers": 2, "num_attention_heads": 32, "num_query_groups": 8, "moe_router_topk": 2}
    shape = arguments.model_shape({**values, "group_query_attention": grouped})
    assert (shape.num_query_groups, shape.num_experts, shape.moe_router_topk) == (groups, 0, None)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_gits_own_in_every_kind_of_checkout(tmp_path):
    def git(*words):
        command = ["git", "-C", tmp_path / "stack", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    package = str(tmp_path / "stack/megatron")
    (tmp_path / "stack").mkdir()
    git("init")
    assert checkout.commit_of(package) is None
    git("commit", "--allow-empty", "-m", "first")
    git("worktree", "add", "../other")
    first = git("rev-parse", "HEAD")
    git("pack-refs", "--all")
    assert checkout.commit_of(package) == checkout.commit_of(str(tmp_path / "other/megatron")) == first
    git("commit", "--allow-empty", "-m", "second")
    assert checkout.commit_of(package) == git("rev-parse", "HEAD") != first
    assert checkout.commit_of(str(tmp_path / "stack/.venv/site-packages/megatron")) is None
