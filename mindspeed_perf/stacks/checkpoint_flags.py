"""The flags that save checkpoints: how to make saves cheaper, and how one run can change the next."""

from __future__ import annotations

import re
from typing import NamedTuple

from mindspeed_perf.stacks.launch_options import FlagChange, LaunchOptions

SAVE = "--save"
EFFECTS = {
    SAVE: "every run writes checkpoints there, and may replace yours",
    "--load": "a run resumes from whatever is there, even what an earlier run saved",
    "--non-persistent-save-interval": "every run writes checkpoints, from which the next may resume",
}
ASYNC_SAVE_PACKAGE = "nvidia-resiliency-ext"
EVALUATION_INTERVAL_FLAG, EVALUATION_LENGTH_FLAG = "--eval-interval", "--eval-iters"
_ASYNC_SAVE, _WORKER = "--async-save", "--use-persistent-ckpt-worker"
# Without the worker, Megatron turns asynchronous saves off from this release on, and later refuses to start.
_NEEDS_THE_WORKER = (0, 16)
# From this release on, the formats of FSDP can be saved asynchronously too, and all need the package.
_NEEDS_THE_PACKAGE = (0, 17)
_FSDP_FORMATS = ("torch_dcp", "fsdp_dtensor")
# MindSpeed-LLM can from 26.1.0, which calls itself 26.0.0dev0. This argument came with it.
_NEW_IN_LLM_26_1 = "enable_mhc"


class Saving(NamedTuple):
    is_asynchronous: bool = False
    #: Empty if saves are asynchronous already, or cannot be.
    asynchronous_flags: FlagChange = FlagChange()
    changes_format: bool = False
    needs_package: bool = False


def saving_of(options: LaunchOptions) -> Saving:
    arguments = options.arguments
    if arguments.get("async_save"):
        return Saving(is_asynchronous=True)
    if not _has_asynchronous_saves(options):
        return Saving()
    # A checkout has no version, so its arguments tell too.
    release = tuple(map(int, re.findall(r"\d+", str(options.versions.get("megatron")))[:2]))
    needs_package = release >= _NEEDS_THE_PACKAGE or "async_strategy" in arguments
    needs_worker = release >= _NEEDS_THE_WORKER if release else "use_persistent_ckpt_worker" in arguments
    current = arguments.get("ckpt_format")
    if current in _FSDP_FORMATS and not needs_package:
        return Saving()
    new_format: tuple[str, ...] = ()
    if current is None and not arguments.get("use_dist_ckpt"):  # Megatron 0.7 and 0.8.
        new_format = ("--use-dist-ckpt",)
    elif current is None and arguments.get("dist_ckpt_format", "torch_dist") != "torch_dist":
        new_format = ("--dist-ckpt-format", "torch_dist")
    elif current not in (None, "torch_dist", *_FSDP_FORMATS):
        new_format = ("--ckpt-format", "torch_dist")
    words = [_ASYNC_SAVE, *([_WORKER] if needs_worker else [])]
    if new_format:
        words += [*new_format, "--auto-detect-ckpt-format"]  # The last one loads the old checkpoint.
    return Saving(False, FlagChange(tuple(words)), bool(new_format), needs_package)


def _has_asynchronous_saves(options: LaunchOptions) -> bool:
    arguments = options.arguments
    if arguments.get("use_legacy_models", arguments.get("use_mcore_models") is False):
        return False  # They have no distributed checkpoints.
    if options.is_mindspeed_llm:
        is_pretraining = not (arguments.get("stage") or arguments.get("lora_target_modules"))
        return _NEW_IN_LLM_26_1 in arguments and is_pretraining and not arguments.get("enable_hf2mg_convert")
    return "async_save" in options.accepts or "ckpt_format" in arguments


def rarer_saves(options: LaunchOptions, interval: int, advised: int) -> FlagChange:
    """Empty if something else than the flag makes the job save so often, or Megatron would refuse it."""
    retained = options.count("save_retain_interval") or advised
    if options.save_interval != interval or retained % advised:
        return FlagChange()
    return FlagChange(("--save-interval", str(advised)))
