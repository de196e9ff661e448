"""The options with which each stack evens out the load of a MoE model's experts."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from mindspeed_perf.stacks.launch_options import LaunchOptions, flag_of

_TYPE, _COEFFICIENT = "moe_router_load_balancing_type", "moe_aux_loss_coeff"
_BIAS, _BIAS_RATE = "moe_router_enable_expert_bias", "moe_router_bias_update_rate"
_CAPACITY = "moe_expert_capacity_factor"
_DEVICE_LOSS = "moe_device_level_aux_loss_coeff"
# MindSpeed builds both into the MoE layer of its overlapped schedule.
_PLACEMENT, _HOT_EXPERTS, _OVERLAP = "enable_expert_placement", "balanced_moe_experts", "moe_fb_overlap"
_USUAL_COEFFICIENT = "1e-2"  # What Megatron's help recommends.


class Method(enum.Enum):
    BALANCING_LOSS = enum.auto()
    STRONGER_LOSS = enum.auto()
    DEVICE_LOSS = enum.auto()
    EXPERT_BIAS = enum.auto()
    FASTER_BIAS = enum.auto()
    CAPACITY = enum.auto()
    MOVE_EXPERTS = enum.auto()
    COPY_HOT_EXPERTS = enum.auto()


class Option(NamedTuple):
    method: Method
    #: Flags to pass, with their values; or one flag whose value must go up.
    words: tuple[str, ...]


def options(launch: LaunchOptions) -> list[Option]:
    """Those that the stack has and the job could still use. A stack records each switch, on or off."""
    arguments = launch.arguments
    types = [str(name) for name in _listed(arguments.get(_TYPE))]
    has_loss = any("aux_loss" in name or name == "group_limited_greedy" for name in types)
    found = []
    if has_loss and any(_listed(arguments.get(_COEFFICIENT))):
        found.append(Option(Method.STRONGER_LOSS, (flag_of(_COEFFICIENT),)))
    elif has_loss:
        found.append(Option(Method.BALANCING_LOSS, (flag_of(_COEFFICIENT), _USUAL_COEFFICIENT)))
    elif types in ([], ["none"]):
        words = (flag_of(_TYPE), "aux_loss", flag_of(_COEFFICIENT), _USUAL_COEFFICIENT)
        found.append(Option(Method.BALANCING_LOSS, words))
    if "group_limited_greedy" in types and _DEVICE_LOSS in arguments:
        found.append(Option(Method.DEVICE_LOSS, (flag_of(_DEVICE_LOSS),)))

    if arguments.get(_BIAS):
        found.append(Option(Method.FASTER_BIAS, (flag_of(_BIAS_RATE),)))
    elif _BIAS in arguments and all(name in ("none", "noaux_tc") or "aux_loss" in name for name in types):
        has_score = arguments.get("moe_router_score_function") in ("sigmoid", "sqrtsoftplus")
        score = () if has_score else ("--moe-router-score-function", "sigmoid")
        found.append(Option(Method.EXPERT_BIAS, (flag_of(_BIAS), *score)))

    overlap = () if arguments.get(_OVERLAP) else (flag_of(_OVERLAP),)
    for method, switch in ((Method.MOVE_EXPERTS, _PLACEMENT), (Method.COPY_HOT_EXPERTS, _HOT_EXPERTS)):
        if arguments.get(switch) is False:
            found.append(Option(method, (flag_of(switch), *overlap)))
    may_drop = set(types) <= {"none", "aux_loss", "seq_aux_loss", "global_aux_loss"}
    # The capacity is recorded only once it is set, so its companion switch shows that the stack has it.
    stack_has_capacity = "moe_pad_expert_input_to_capacity" in arguments
    if stack_has_capacity and may_drop and _CAPACITY not in arguments and not arguments.get(_HOT_EXPERTS):
        found.append(Option(Method.CAPACITY, (flag_of(_CAPACITY), "1.25")))
    return found


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
