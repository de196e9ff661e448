"""The balancing options that each stack is offered."""

import pytest

from mindspeed_perf.stacks.expert_balancing import options
from mindspeed_perf.stacks.launch_options import LaunchOptions

MEGATRON_0_8 = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.0}
MEGATRON_0_17 = {
    "moe_router_load_balancing_type": ["none"],
    "moe_router_enable_expert_bias": False,
    "moe_router_score_function": "softmax",
    "moe_pad_expert_input_to_capacity": False,
}
MINDSPEED = {**MEGATRON_0_8, "enable_expert_placement": False, "balanced_moe_experts": True}
DEEPSEEK_V2 = {
    "moe_router_load_balancing_type": "group_limited_greedy",
    "moe_aux_loss_coeff": 0.003,
    "moe_device_level_aux_loss_coeff": 0.0,
    "moe_router_enable_expert_bias": False,
}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (MEGATRON_0_8, ["--moe-aux-loss-coeff 1e-2"]),
        (
            MEGATRON_0_17,
            [
                "--moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2",
                "--moe-router-enable-expert-bias --moe-router-score-function sigmoid",
                "--moe-expert-capacity-factor 1.25",
            ],
        ),
        ({**MEGATRON_0_17, "moe_router_load_balancing_type": "sinkhorn"}, []),
        (MINDSPEED, ["--moe-aux-loss-coeff 1e-2", "--enable-expert-placement --moe-fb-overlap"]),
        (DEEPSEEK_V2, ["--moe-aux-loss-coeff", "--moe-device-level-aux-loss-coeff"]),
    ],
)
def test_only_what_the_stack_has_and_the_job_lacks_is_offered(arguments, expected):
    assert [" ".join(option.words) for option in options(LaunchOptions(arguments, (), {}, 1, 1))] == expected
