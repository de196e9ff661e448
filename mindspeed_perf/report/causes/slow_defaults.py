"""Launch settings that cost time, in words, for the findings that measure that time."""

from __future__ import annotations

from mindspeed_perf.report.wording import size
from mindspeed_perf.stacks.slow_defaults import NO_MASK_FLAG, HostSetting, LoaderMask

#: By argument: what it does, and what to change. {flags} stands for the words to add.
_HOST_SETTINGS = {
    "empty_unused_memory_level": (
        "--empty-unused-memory-level empties the allocator's cache in every step: try {flags}, "
        "unless the job then runs out of memory."
    ),
    "log_params_norm": "--log-params-norm goes through all weights in every step: remove it.",
    "timing_log_level": (
        "--timing-log-level adds barriers to every step: try {flags}. This report keeps all its figures, "
        "but Megatron's log loses its timers."
    ),
    "log_interval": "The work is in the steps that Megatron logs: try {flags}.",
    "exit_duration_in_mins": (
        "--exit-duration-in-mins makes all ranks meet in every step. Without it, the job does not save "
        "and stop at its time limit."
    ),
    "exit_signal_handler": (
        "--exit-signal-handler makes all ranks meet in every step. Without it, the job does not save "
        "when it is told to stop."
    ),
    "rerun_mode": (
        "Megatron's check of results makes all ranks meet in every step. With --rerun-mode disabled, "
        "a step with a wrong result is no longer run again to find a faulty device."
    ),
}


def host_settings_advice(settings: list[HostSetting]) -> str:
    sentences = [_HOST_SETTINGS[each.argument].format(flags=" ".join(each.flags.add)) for each in settings]
    return " ".join(["The launch's own flags can explain this, and may save up to this time.", *sentences])


def mask_evidence(mask: LoaderMask) -> str:
    built = "builds and hands over" if mask.is_rebuilt else "hands over"
    return (
        f"With these flags Megatron's GPTDataset {built} an attention mask of {size(mask.size_bytes)} "
        "for each microbatch, which can take that long."
    )


def mask_advice(mask: LoaderMask) -> str:
    advice = (
        f"Add {NO_MASK_FLAG}, which saves at most this time. Causal attention does not need the mask, "
        "but check first that your own forward_step or model does not use it."
    )
    if mask.layers_build_their_own:
        advice += (
            " With --transformer-impl local, each layer then builds one on the device, "
            "which can take back the gain."
        )
    return advice
