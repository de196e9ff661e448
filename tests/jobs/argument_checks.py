"""Puts generated launches, and the flags that we print for them, through a real stack's own checks.

Prints how many cases of each kind it saw, as JSON. Each disagreement is a kind of its own.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import logging
import os
import random
import sys
import warnings
from unittest import mock

import torch

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks import arguments as recording
from mindspeed_perf.stacks.configuration.choices import Overlap, Recomputation, RecomputeMethod, Refusal
from mindspeed_perf.stacks.configuration.flags import flags_for
from mindspeed_perf.stacks.configuration.reading import read_configuration
from mindspeed_perf.stacks.configuration.splits import SplitKind, split_rules
from mindspeed_perf.stacks.configuration.what_if import what_if
from mindspeed_perf.stacks.launch_options import LaunchOptions

DEVICES = 8
MODEL = """--num-layers 16 --hidden-size 32 --num-attention-heads 4 --seq-length 32 --bf16 --lr 1e-2
    --max-position-embeddings 32 --micro-batch-size 1 --global-batch-size 32 --train-samples 4096
    --transformer-impl local --position-embedding-type rope --no-rope-fusion --disable-bias-linear
    --no-gradient-accumulation-fusion --no-persist-layer-norm --eval-interval 1000
    --tokenizer-type NullTokenizer --vocab-size 64 --mock-data"""
PP = "--pipeline-model-parallel-size"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
CHUNKS, CHUNK_LAYERS = "--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"
GROUP, LAYOUT = "--microbatch-group-size-per-virtual-pipeline-stage", "--pipeline-model-parallel-layout"
COUNTED = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
FULL = "--recompute-granularity full --recompute-method {} --recompute-num-layers {}"
OVERLAPS = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
EXPERTS = "--num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
LAUNCHES = [
    "",
    f"{PP} 2 --recompute-activations --no-overlap-p2p-communication",
    f"{PP} 4 {FULL.format('block', 2)} {OVERLAPS}",
    f"{PP} 4 {CHUNK_LAYERS} 2 --no-overlap-p2p-communication --recompute-granularity selective",
    f"{PP} 2 {CHUNKS} 2 {GROUP} 4 {FULL.format('uniform', 2)}",
    f"{PP} 4 {FIRST} 2 {LAST} 2 {CHUNKS} 2",
    f"{PP} 4 --num-layers 14 {COUNTED}",
    f"{PP} 2 {EXPERTS}",
    f"{PP} 2 --tensor-model-parallel-size 2 {FULL.format('uniform', 1)} --distribute-saved-activations",
    f"{PP} 2 --context-parallel-size 2 {EXPERTS} --transformer-impl transformer_engine",
    f"{PP} 2 {CHUNK_LAYERS} 4 {OVERLAPS} --overlap-param-gather-with-optimizer-step --ckpt-format torch",
]
LAYOUT_LAUNCHES = [
    f"{PP} 4 {LAYOUT} Et*3|(tt|)*6,t,L",
    f"{PP} 4 {LAYOUT} Et*6|t*6|t*4m|L --mtp-num-layers 1",
    f"{PP} 2 --mtp-num-layers 1",
]
WORDS = [
    *(f"{PP} {size}" for size in (1, 2, 3, 4, 8)),
    *(f"{flag} {count}" for flag in (FIRST, LAST) for count in (1, 2, 4, 7)),
    *(f"{flag}={count}" for flag in (CHUNKS, CHUNK_LAYERS) for count in (1, 2, 3, 4)),
    *(f"{GROUP} {count}" for count in (2, 4, 5, 6, 64)),
    *(FULL.format(method, count) for method in ("block", "uniform") for count in (1, 3)),
    *(f"--micro-batch-size {size}" for size in (2, 3, 4)),
    *(f"--global-batch-size {size}" for size in (12, 20, 64)),
    *(
        f"{FIRST} 3 {LAST} 3",
        f"{FIRST} 9 {LAST} 7",
        "--recompute-activations",
        "--recompute-granularity full",
    ),
    *(COUNTED, *COUNTED.split(), OVERLAPS, *OVERLAPS.split(), "--no-overlap-p2p-communication"),
]
LAYOUTS = ["Et*9|t*7L", "E|(t*8|)*2L", "E(tt|)*7ttL", "Et*8|t*8mL", "Et*8|t*7L", "t|Et*15L", "Et*8|x*8L"]
# Megatron finds these only when it runs the layers.
FOUND_IN_A_FORWARD = ("--recompute-method uniform",)


class Started(Exception):
    """The stack got past its checks."""


@contextlib.contextmanager
def ended_at(module, function):
    with mock.patch.object(module, function, side_effect=Started), contextlib.suppress(Started):
        yield


class Megatron:
    def __init__(self, versions):
        from megatron.training import arguments

        self.versions, self.arguments = versions, arguments
        if hasattr(arguments, "add_megatron_arguments"):
            # Building the parser takes longer than all checks.
            build = arguments.add_megatron_arguments
            built = functools.lru_cache(lambda: build(arguments.argparse.ArgumentParser(allow_abbrev=False)))
            arguments.add_megatron_arguments = lambda _: built()

    def launch(self, words, devices):
        """What a run would record, and each position's (offset, layers)."""
        os.environ.update(WORLD_SIZE=str(devices), CUDA_DEVICE_MAX_CONNECTIONS="1")
        sys.argv = ["job", *words]
        with contextlib.redirect_stdout(io.StringIO()):
            args, config = self.parse()
            sizes = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size or 1
            self.form_groups(args, devices)
            self.start_schedule(config, *sizes, self.count_microbatches(args))
        values = {**vars(args), **recording.forgotten_switches(sys.argv)}
        choices = {name: [values[name]] for name in ("transformer_impl", "moe_token_dispatcher_type")}
        accepts = [name for name in recording.MAIN_ARGUMENTS if name in values]
        options = LaunchOptions(recording.recorded(values, choices), accepts, self.versions, *sizes)
        others = args.tensor_model_parallel_size, args.context_parallel_size, args.expert_model_parallel_size
        layout = Layout(devices, sizes[0], args.data_parallel_size, *others, sizes[1])
        built = [self.layers_at(config, *sizes, position) for position in range(sizes[0] * sizes[1])]
        # Given both ends of a single stage, Megatron silently builds too few.
        assert sum(count for _, count in built) == args.num_layers
        return options, layout, built

    def parse(self):
        args = self.arguments.validate_args(self.arguments.parse_args())
        if self.versions["megatron"] == "0.21.0":  # Some of its rules have moved into its run config.
            from megatron.training import argument_utils

            args.padded_vocab_size = 128
            model = argument_utils.gpt_config_from_args(args)
            argument_utils.pretrain_cfg_container_from_args(args, model).validate()
            return args, model.transformer
        return args, self.arguments.core_transformer_config_from_args(args)

    def count_microbatches(self, args):
        from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator

        sizes = args.global_batch_size, args.micro_batch_size, args.data_parallel_size
        return ConstantNumMicroBatchesCalculator(*sizes, False, 0).get()

    def form_groups(self, args, devices):
        from megatron.core import parallel_state

        names = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
        sizes = {f"{name}_parallel_size": getattr(args, f"{name}_parallel_size") for name in names}
        as_rank_0 = mock.patch.multiple(
            torch.distributed, is_initialized=lambda: True, get_world_size=lambda: devices, get_rank=lambda: 0
        )
        with as_rank_0, ended_at(parallel_state, "create_group"):
            parallel_state.initialize_model_parallel(**sizes)

    def start_schedule(self, config, stages, chunks, microbatches):
        from megatron.core.enums import ModelType
        from megatron.core.pipeline_parallel import schedules

        if chunks == 1:
            return
        chunk, peers = torch.nn.Module(), mock.MagicMock(config=config)
        chunk.config, chunk.model_type = config, ModelType.encoder_or_decoder
        peers.pp_group.size.return_value, peers.pp_group.rank.return_value = stages, 0
        with ended_at(schedules, "get_schedule_table"):
            schedules.forward_backward_pipelining_with_interleaving(
                forward_step_func=None,
                data_iterator=[None] * chunks,
                model=[chunk] * chunks,
                num_microbatches=microbatches,
                seq_length=32,
                micro_batch_size=1,
                forward_only=True,
                p2p_communicator=peers,
                pg_collection=mock.MagicMock(**{"tp.size.return_value": 1}),
            )

    def layers_at(self, config, stages, chunks, position):
        from megatron.core import parallel_state
        from megatron.core.transformer.transformer_block import get_num_layers_to_build
        from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

        chunk, stage = divmod(position, stages)
        parallel_state.set_pipeline_model_parallel_rank(stage)
        parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks if chunks > 1 else None)
        place = config, chunk if chunks > 1 else None, stage
        return get_transformer_layer_offset(*place), get_num_layers_to_build(*place)


def _own(words):
    return " ".join(words[len(MODEL.split()) :])


def changed(words, change):
    kept, is_removed = [], False
    for word in words:
        is_removed = word in change.remove if word.startswith("--") else is_removed
        kept += [] if is_removed else [word]
    assert set(change.remove) <= set(words), (words, change)
    return [*kept, *change.add]


def assert_gives(stack, words, devices, target):
    options, layout, built = stack.launch(words, devices)
    placement = target.placement
    slots = [sum(pair) for pair in zip(placement.layers, placement.empty_layers or [0] * len(built))]
    assert [count for _, count in built] == slots, built
    assert all(offset == sum(slots[:p]) for p, (offset, count) in enumerate(built) if count), built
    assert read_configuration(options, layout) == target


def any_target(chance, options, current):
    stages = chance.choice([current.stages, 1, 2, 4])
    chunks = chance.choice([1, 1, 2, 4]) if stages > 1 else 1
    method = chance.choice(list(RecomputeMethod))
    counted = method in (RecomputeMethod.BLOCK, RecomputeMethod.UNIFORM)
    other = Recomputation(method, chance.choice([1, 2]) if counted else 0)
    recomputation = chance.choice([current.recomputation, other])
    if not (rules := split_rules(options, stages, chunks, recomputation)):
        return None
    rule = chance.choice(rules)
    if rule.kind is SplitKind.ANY:
        layers = [rule.fewest_at_ends, *[rule.multiple] * (stages * chunks - 2), rule.fewest_at_ends]
        while sum(layers) < rule.layers:
            layers[chance.randrange(len(layers))] += rule.multiple
        placement = rule.placement(layers)
    else:
        placement = chance.choice(list(rule.placements()))
    both = {Overlap.GRADIENTS, Overlap.PARAMETERS}
    overlaps = chance.choice([current.overlaps - {Overlap.TRANSFERS}, set(), {Overlap.GRADIENTS}, both])
    return dataclasses.replace(
        current,
        placement=placement,
        dp_size=current.dp_size * current.stages // stages,
        micro_batch_size=chance.choice([1, 1, 2]),
        recomputation=recomputation,
        distributed_optimizer=Overlap.PARAMETERS in overlaps or chance.random() < 0.3,
        overlaps=frozenset(
            overlaps | ({Overlap.TRANSFERS} if chunks > 1 and chance.random() < 0.8 else set())
        ),
        microbatch_group=chance.choice([None, None, 2 * stages]) if chunks > 1 else None,
    )


def check_target(stack, chance, words, options, layout, current):
    target = any_target(chance, options, current)
    try:
        change = flags_for(options, layout, current, target or current)
    except Refusal as refusal:
        assert "no flags that split" not in str(refusal), target
        return "target refused"
    try:
        assert_gives(stack, changed(words, change), DEVICES, target or current)
    except Exception as error:
        return f"WRONG: {error!r} for {change} after {_own(words)}"
    return "target spelled"


def check_what_if(stack, chance, words, options, layout, current, choices):
    typed = " ".join(chance.sample(choices, chance.choice([1, 1, 2]))).split()
    devices = chance.choice([DEVICES] * 4 + [4, 12, 16])
    try:
        target, change = what_if(options, layout, current, typed, devices)
    except Refusal as refusal:
        if any(part in str(refusal) for part in ("Cannot model", *FOUND_IN_A_FORWARD)):
            return "what-if not modelled"
        try:
            # That switch would overrule the typed granularity, where we take it away.
            stack.launch([word for word in words if word != "--recompute-activations"] + typed, devices)
        except (AssertionError, ValueError, RuntimeError, ZeroDivisionError, SystemExit):
            return "what-if refused by both"
        return f"WRONG: {refusal} But the stack accepts {typed} on {devices} devices after {_own(words)}"
    try:
        assert_gives(stack, changed(words, change), devices, target)
    except Exception as error:
        return f"WRONG: {error!r} for {change} on {devices} devices after {_own(words)}"
    return "what-if accepted by both"


def check_all(stack, launches, choices, cases):
    chance, seen = random.Random(launches[0]), collections.Counter()
    for launch in launches:
        words = f"{MODEL} {launch}".split()
        options, layout, _ = stack.launch(words, DEVICES)
        current = read_configuration(options, layout)
        assert_gives(stack, words, DEVICES, current)
        for _ in range(cases):
            seen[check_target(stack, chance, words, options, layout, current)] += 1
            for _ in range(2):
                seen[check_what_if(stack, chance, words, options, layout, current, choices)] += 1
    return seen


if __name__ == "__main__":
    from mindspeed_perf import cpu_mode

    cpu_mode.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    release, cases = sys.argv[1], int(sys.argv[2])
    choices = WORDS + [f"{LAYOUT} {layout}" for layout in LAYOUTS]
    print(
        json.dumps(
            check_all(Megatron({"megatron": release}), LAUNCHES + LAYOUT_LAUNCHES, choices, cases), indent=0
        )
    )
