"""The flags for cheaper saves, by stack and checkpoint format."""

import pytest

from mindspeed_perf.stacks.checkpoint_flags import rarer_saves, saving_of
from mindspeed_perf.stacks.launch_options import LaunchOptions

WORKER = "--async-save --use-persistent-ckpt-worker"
TO_TORCH_DIST = "--ckpt-format torch_dist --auto-detect-ckpt-format"


def options(megatron, llm=None, **arguments):
    accepts = [] if megatron == "0.6.0" else ["async_save"]
    return LaunchOptions(arguments, accepts, {"megatron": megatron, "mindspeed_llm": llm}, 1, 1)


@pytest.mark.parametrize(
    ("launch", "flags"),
    [
        (options("0.6.0"), ""),
        (options("0.7.0", use_mcore_models=False), ""),
        (options("0.8.0", use_legacy_models=False), "--async-save --use-dist-ckpt --auto-detect-ckpt-format"),
        (options("0.12.1", ckpt_format="torch_dist"), "--async-save"),
        (options("0.12.1", ckpt_format="torch", use_legacy_models=True), ""),
        (options("0.16.1", ckpt_format="fsdp_dtensor"), ""),
        (options("0.17.1", ckpt_format="fsdp_dtensor"), WORKER),
        (options("0.17.1", ckpt_format="torch"), f"{WORKER} {TO_TORCH_DIST}"),
        (options("0.17.1", ckpt_format="torch_dist", async_save=True), ""),
        (options("unknown", ckpt_format="torch_dist", use_persistent_ckpt_worker=False), WORKER),
        (options("0.12.1", "26.0.0.dev0", ckpt_format="torch"), ""),
        (
            options("0.12.1", "unknown", ckpt_format="torch", enable_mhc=False),
            f"--async-save {TO_TORCH_DIST}",
        ),
        (options("0.12.1", "unknown", ckpt_format="torch", enable_mhc=False, stage="sft"), ""),
    ],
)
def test_the_flags_for_asynchronous_saves(launch, flags):
    assert " ".join(saving_of(launch).asynchronous_flags.add) == flags


def test_a_longer_interval_is_a_flag_only_where_it_would_work():
    assert rarer_saves(options("0.17.1", save_interval=10), 10, 50).add == ("--save-interval", "50")
    assert not rarer_saves(options("0.17.1", save_interval=1000), 10, 50).add
    assert not rarer_saves(options("0.17.1", save_interval=10, save_retain_interval=120), 10, 50).add
