"""The calculator API against a real wheel. test_releases.py runs this file on each of the others."""

import random
import re
import sys
from types import SimpleNamespace

import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime.features.calculator.built_in import BuiltInCalculator
from mindspeed_perf.schema.errors import SettingError, UserError
from mindspeed_perf.stacks.batch_sizes import BatchSizes

LABELS = {(0, 5): "1.0", (0, 6): "1.0.0", (0, 8): "2.0.0", (0, 12): "2.3.0", (0, 16): "26.0", (0, 17): "v2.2"}


def sizes(global_batch=64, micro=2, dp=4, **more):
    return SimpleNamespace(
        global_batch_size=global_batch, micro_batch_size=micro, data_parallel_size=dp, **more
    )


@pytest.fixture
def stock(megatron, patch):
    if megatron.release < (0, 8):
        pytest.skip("this wheel has no calculator")
    return sys.modules["megatron.core.num_microbatches_calculator"]


@pytest.fixture
def ramps(megatron):
    if megatron.release >= (0, 18):
        pytest.skip("this release ignores ramp-ups")


def start(stock, *arguments):
    extra = (False,) if hasattr(stock, "_build_num_microbatches_calculator") else ()
    stock.init_num_microbatches_calculator(0, *arguments, *extra)


def random_ramp(rng):
    micro, dp = rng.randint(1, 4), rng.randint(1, 4)
    first, increment = (micro * dp * rng.randint(1, 4) for _ in range(2))
    last = first + increment * rng.randint(1, 9)
    return sizes(last, micro, dp, rampup_batch_size=[first, increment, rng.randint(1, 400)], seq_length=8)


def test_global_64_micro_2_dp_4_is_8(patch):
    patch()
    assert perf.build_num_microbatches_calculator(sizes()).get() == 8
    perf.rebuild_num_microbatches_calculator(sizes())
    assert (perf.get_num_microbatches(), perf.get_current_global_batch_size()) == (8, 64)


def test_megatrons_start_up_goes_through_the_shim(stock, patch):
    patch()
    start(stock, None, 64, 2, 4)
    assert perf.status()["microbatches"]["counters"] == {"builds": 1}
    assert type(stock._GLOBAL_NUM_MICROBATCHES_CALCULATOR).__module__ == stock.__name__
    assert perf.get_num_microbatches() == stock.get_num_microbatches() == 8


def test_a_rebuild_changes_what_megatron_returns_and_a_build_does_not(stock, patch):
    patch()
    start(stock, None, 64, 2, 4)
    perf.build_num_microbatches_calculator(sizes(16))
    assert stock.get_num_microbatches() == perf.get_num_microbatches() == 8
    perf.rebuild_num_microbatches_calculator(sizes(128))
    assert stock.get_num_microbatches() == 16


@pytest.mark.parametrize(
    "bad",
    [sizes(66, 5, 7), sizes(66, 0, 7), sizes(66, "5", 7), sizes(3, 5, 7, decrease_batch_size_if_needed=True)],
)
def test_a_failed_rebuild_names_the_sizes_and_keeps_the_old_calculator(patch, bad):
    patch()
    perf.rebuild_num_microbatches_calculator(sizes())
    with pytest.raises(UserError, match=rf"{bad.global_batch_size}\D+{bad.micro_batch_size}\D+7"):
        perf.rebuild_num_microbatches_calculator(bad)
    assert perf.get_num_microbatches() == 8


@pytest.mark.parametrize("moved_by", ["arguments", "our update", "the calculator"])
def test_a_rebuild_keeps_the_position_of_a_ramp(patch, ramps, moved_by):
    patch()
    args = sizes(16, 2, 1, rampup_batch_size=["4", "4", "64"])
    calculator = perf.rebuild_num_microbatches_calculator(args)
    assert perf.get_current_global_batch_size() == 4
    if moved_by == "arguments":
        args.consumed_train_samples = 32
    elif moved_by == "our update":
        perf.update_num_microbatches(32)
    else:
        calculator.update(32, True)
    args.micro_batch_size = 4
    perf.rebuild_num_microbatches_calculator(args)
    assert (perf.get_current_global_batch_size(), perf.get_num_microbatches()) == (8, 2)


def test_a_rebuild_defaults_to_megatrons_arguments(patch, monkeypatch):
    patch()
    with pytest.raises(UserError, match="no arguments yet"):
        perf.rebuild_num_microbatches_calculator()
    with pytest.raises(UserError, match="no microbatch calculator yet"):
        perf.get_num_microbatches()
    holder = SimpleNamespace(_GLOBAL_ARGS=sizes(96, gtp_weight_remat_size=2))
    monkeypatch.setitem(sys.modules, "megatron.training.global_vars", holder)
    perf.rebuild_num_microbatches_calculator()
    assert perf.get_num_microbatches() == 6


@pytest.mark.slow
def test_ours_the_built_in_and_the_stock_calculator_agree(stock, patch, ramps):
    rng = random.Random(1)
    unpatched = []
    for _ in range(60):
        args = random_ramp(rng)
        stock._GLOBAL_NUM_MICROBATCHES_CALCULATOR = None
        start(
            stock,
            args.rampup_batch_size,
            args.global_batch_size,
            args.micro_batch_size,
            args.data_parallel_size,
        )
        unpatched.append((args, stock._GLOBAL_NUM_MICROBATCHES_CALCULATOR))
    patch()
    for args, calculator in unpatched:
        stock._GLOBAL_NUM_MICROBATCHES_CALCULATOR = calculator
        rivals = perf.build_num_microbatches_calculator(args), BuiltInCalculator(BatchSizes.of(args))
        for consumed in range(args.rampup_batch_size[2] + 3):
            stock.update_num_microbatches(consumed)
            for rival in rivals:
                rival.update(consumed, True)
                assert rival.get() == stock.get_num_microbatches(), (args, consumed)


def test_an_ignored_ramp_is_warned_of_with_a_schedule_that_equals_it(megatron, stock, patch, capsys):
    if megatron.release < (0, 18):
        pytest.skip("this release honours ramp-ups")
    patch()
    start(stock, [4, 4, 64], 16, 2, 1)
    assert '"0:4 22:8 43:12 64:16"' in capsys.readouterr().err
    rng = random.Random(2)
    for _ in range(40):
        args = random_ramp(rng)
        assert (
            perf.build_num_microbatches_calculator(args).get_current_global_batch_size()
            == args.global_batch_size
        )
        ramp = BuiltInCalculator(BatchSizes.of(args))
        args.step_batch_size_schedule = re.search(r'schedule "(.*)"', capsys.readouterr().err)[1]
        steps = perf.build_num_microbatches_calculator(args)
        for consumed in range(args.rampup_batch_size[2] + 3):
            ramp.update(consumed)
            steps.update(consumed, True)
            assert steps.get() == ramp.get()


def test_the_label_of_the_installed_layout_is_accepted(megatron, patch):
    patch(ML_VERSION=LABELS.get(megatron.release, "auto"))
    assert perf.build_num_microbatches_calculator(sizes()).get() == 8


def test_the_label_of_another_layout_stops_start_up(megatron, patch):
    label, means = ("2.3.0", "0.9-0.17") if megatron.release == (0, 8) else ("2.0.0", "0.8")
    version = r"\.".join(map(str, megatron.release))
    with pytest.raises(
        SettingError, match=rf"ML_VERSION={label} .*{means}.*Megatron {version}.*ML_VERSION=auto"
    ):
        patch(ML_VERSION=label)
