"""Launch settings that can cost time, and how much. A cause names one only where the run shows that time.

The limits are our own estimates. They are generous, and serve only to rule a setting out.
"""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.stacks.launch_options import FlagChange, LaunchOptions, flag_of

NO_MASK_FLAG = "--no-create-attention-mask-in-dataloader"
LOG_INTERVAL = "log_interval"
# The slowest that a mask is collated and pinned; built first; and copied and broadcast.
_COLLATED_BYTES_PER_MS, _REBUILT_BYTES_PER_MS, _COPIED_BYTES_PER_MS = 0.4e6, 0.04e6, 2e6
# With one of these, GPTDataset cannot reuse its mask.
_REBUILDS_MASK = ("reset_position_ids", "eod_mask_loss")
_LONGER_LOG_INTERVAL = 10


class LoaderMask(NamedTuple):
    """A causal mask that Megatron's GPTDataset gives with each sample, although the model needs none."""

    #: For a microbatch.
    size_bytes: int
    is_rebuilt: bool
    #: Megatron's own attention builds one in every layer when it gets none.
    layers_build_their_own: bool

    @property
    def most_loading_ms(self) -> float:
        return self.size_bytes / (_REBUILT_BYTES_PER_MS if self.is_rebuilt else _COLLATED_BYTES_PER_MS)

    @property
    def most_copying_ms(self) -> float:
        return self.size_bytes / _COPIED_BYTES_PER_MS


def needless_mask(options: LaunchOptions) -> LoaderMask | None:
    arguments, length, samples = options.arguments, options.count("seq_length"), options.micro_batch_size
    if not (arguments.get("create_attention_mask_in_dataloader") and length and samples):
        return None
    # Given no mask, a legacy model's unfused attention silently looks at later tokens.
    is_legacy = arguments.get("use_legacy_models", arguments.get("use_mcore_models") is False)
    # MindSpeed overrules the flag, and keeps the mask only where it needs it.
    is_mindspeed = options.is_mindspeed_llm or options.versions.get("mindspeed")
    has_decoder_of_its_own = arguments.get("decoder_seq_length")
    if is_legacy or is_mindspeed or has_decoder_of_its_own or arguments.get("reset_attention_mask"):
        return None
    is_rebuilt = any(map(arguments.get, _REBUILDS_MASK))
    return LoaderMask(samples * length**2, is_rebuilt, arguments.get("transformer_impl") == "local")


class HostSetting(NamedTuple):
    """An argument that makes every rank work outside the schedule, in every step."""

    argument: str
    #: The values that do so. None stands for all but zero and false.
    values: tuple[object, ...] | None
    #: After `train_step` has returned, or else inside it.
    between_steps: bool
    most_ms: float
    #: None is printed where the job would lose a protection, which is for the user to weigh.
    flags: FlagChange = FlagChange()


def _set_to(argument: str, value: int) -> FlagChange:
    return FlagChange(add=(flag_of(argument), str(value)))


#: The costliest first.
HOST_SETTINGS = (
    HostSetting("empty_unused_memory_level", None, False, 1000, _set_to("empty_unused_memory_level", 0)),
    HostSetting("log_params_norm", None, True, 300, FlagChange(remove=("--log-params-norm",))),
    HostSetting("timing_log_level", None, False, 50, _set_to("timing_log_level", 0)),
    HostSetting(LOG_INTERVAL, (1,), True, 30),
    HostSetting("exit_duration_in_mins", None, True, 10),
    HostSetting("exit_signal_handler", None, True, 10),
    HostSetting("rerun_mode", ("validate_results",), False, 10),
)


def settings_in_every_step(options: LaunchOptions, between_steps: bool, work_ms: float) -> list[HostSetting]:
    """The job's settings that work in that place, if together they can take that long."""
    found = [each for each in HOST_SETTINGS if each.between_steps == between_steps and _is_on(each, options)]
    if sum(each.most_ms for each in found) < work_ms:
        return []
    # One that can explain only a small part would distract from the others.
    return [_with_flags(each, options) for each in found if each.most_ms >= work_ms / 4]


def settings_with_period(options: LaunchOptions, period: int) -> list[HostSetting]:
    """For work between steps. The period alone ties it to logging, however long it takes."""
    if period != options.count(LOG_INTERVAL):
        return []
    return [_with_flags(each, options) for each in HOST_SETTINGS if each.argument == LOG_INTERVAL]


def flags_of(settings: list[HostSetting]) -> FlagChange:
    return FlagChange(
        tuple(word for each in settings for word in each.flags.add),
        tuple(word for each in settings for word in each.flags.remove),
    )


def _is_on(setting: HostSetting, options: LaunchOptions) -> bool:
    value = options.arguments.get(setting.argument)
    if setting.argument == "timing_log_level" and options.arguments.get("barrier_with_L1_time") is False:
        return False  # Our timers do not synchronise, so only the barriers cost time.
    return bool(value) if setting.values is None else value in setting.values


def _with_flags(setting: HostSetting, options: LaunchOptions) -> HostSetting:
    if setting.argument != LOG_INTERVAL:
        return setting
    longer = _LONGER_LOG_INTERVAL * (options.count(LOG_INTERVAL) or 1)
    flags = _set_to(LOG_INTERVAL, longer).add
    # Megatron refuses an interval for memory that is no multiple of it.
    if (memory_interval := options.count("log_memory_interval") or 0) % longer:
        flags += _set_to("log_memory_interval", (memory_interval // longer + 1) * longer).add
    return setting._replace(flags=FlagChange(flags))
