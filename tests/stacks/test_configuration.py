import dataclasses
import json

import pytest

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks.arguments import MAIN_ARGUMENTS
from mindspeed_perf.stacks.configuration.choices import Placement, Recomputation, RecomputeMethod, Refusal
from mindspeed_perf.stacks.configuration.consequences import NumbersChange, consequences
from mindspeed_perf.stacks.configuration.flags import flags_for
from mindspeed_perf.stacks.configuration.reading import read_configuration
from mindspeed_perf.stacks.configuration.splits import split_rules
from mindspeed_perf.stacks.configuration.what_if import what_if
from mindspeed_perf.stacks.launch_options import LaunchOptions
from tests.support.launch import JOBS, run_python

NEW, OLD = {"megatron": "0.17.1"}, {"megatron": "0.12.1"}
NPU = {**OLD, "mindspeed_llm": "2.3.0"}
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
CHUNKS, CHUNK_LAYERS = "--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"
LAYOUT = "--pipeline-model-parallel-layout"
FULL = "--recompute-granularity full --recompute-method {} --recompute-num-layers {}"
ENDS = {"decoder_first_pipeline_num_layers": 3, "decoder_last_pipeline_num_layers": 3}
INTERLEAVED = {"chunks": 2, "num_layers_per_virtual_pipeline_stage": 2}
EXPERT_OVERLAP = {"overlap_moe_expert_parallel_comm": True}
BLOCK = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2}


def job(versions=NEW, stages=4, chunks=1, **arguments):
    """Sixteen layers, on two replicas."""
    arguments = {"num_layers": 16, "micro_batch_size": 1, "global_batch_size": 16, **arguments}
    accepts = set(MAIN_ARGUMENTS) - {"noop_layers", "num_layer_list"}
    options = LaunchOptions(arguments, accepts, versions, stages, chunks)
    layout = Layout(2 * stages, stages, 2, chunks=chunks)
    return options, layout, read_configuration(options, layout)


def spelled(change):
    return " ".join(change.add), " ".join(change.remove)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.17.1", "0.21.0"])
def test_megatron_builds_what_we_spell_and_refuses_what_we_refuse(release):
    output = run_python(JOBS / "argument_checks.py", release, args=[release, 7], warm=True).check().output
    seen = json.loads(output[output.rindex("{\n") :])
    assert not [kind for kind in seen if kind.startswith("WRONG")]
    assert min(seen["target spelled"], seen["what-if accepted by both"], seen["what-if refused by both"]) > 70


@pytest.mark.parametrize(
    ("launch", "layers", "add", "remove"),
    [
        (ENDS, (4, 4, 4, 4), "", f"{FIRST} {LAST}"),
        ({}, (5, 4, 4, 3), f"{FIRST} 5 {LAST} 3", ""),
        ({"stages": 2, "versions": OLD}, (9, 7), f"{FIRST} 9", ""),
        (ENDS, (5, 5, 4, 2), f"{LAYOUT} Et*5|t*5|t*4|ttL", f"{FIRST} {LAST}"),
        (INTERLEAVED, (3, 2, 2, 1) * 2, f"{FIRST} 6 {LAST} 2 {CHUNKS} 2", CHUNK_LAYERS),
        (
            {**INTERLEAVED, "mtp_num_layers": 1},
            (3, 2, 2, 2, 2, 2, 3, 0),
            f"{LAYOUT} Et*3|(tt|)*5t*3|mL",
            CHUNK_LAYERS,
        ),
        ({"versions": NPU}, (5, 5, 4, 2), "--num-layer-list 5,5,4,2", ""),
        (
            {"versions": NPU, **INTERLEAVED, "first_k_dense_replace": 3},
            (2, 3, 2, 2, 2, 2, 2, 1),
            f"--num-layers 24 --first-k-dense-replace 4 {CHUNK_LAYERS} 3 --noop-layers 2,8,11,14,17,20,22,23",
            "",
        ),
    ],
)
def test_a_split_has_its_simplest_spelling(launch, layers, add, remove):
    options, layout, current = job(**launch)
    rule = split_rules(options, current.stages, current.chunks, Recomputation())[-1]
    change = flags_for(
        options, layout, current, dataclasses.replace(current, placement=rule.placement(layers))
    )
    assert spelled(change) == (add, remove)


@pytest.mark.parametrize(
    ("launch", "chunks", "counts"),
    [
        ({}, 1, {"EVEN": 1, "ENDS": 49, "ANY": 680}),
        ({"versions": OLD}, 2, {"EVEN": 1, "ENDS": 9}),
        ({"versions": {"megatron": "0.8.0"}}, 1, {"EVEN": 1}),
        ({"versions": NPU}, 1, {"EVEN": 1, "ANY": 455}),
        ({"versions": NPU, "num_experts": 8, "moe_layer_freq": 2}, 2, {"EVEN": 1}),
        ({"versions": OLD, "num_layers": 12}, 2, {"ENDS": 4}),
    ],
)
def test_the_rules_list_each_split_that_the_stack_can_spell(launch, chunks, counts):
    rules = split_rules(job(**launch)[0], 4, chunks, Recomputation())
    assert {rule.kind.name: len(set(rule.placements())) for rule in rules} == counts


def test_old_releases_need_whole_groups_for_uniform_recomputation():
    in_pairs = Recomputation(RecomputeMethod.UNIFORM, 2)
    multiples = [split_rules(job(versions)[0], 4, 1, in_pairs)[-1].multiple for versions in (OLD, NEW)]
    assert multiples == [2, 1]


def test_empty_layers_are_read_apart_from_real_ones():
    _, _, current = job(NPU, num_layers=16, noop_layers=[0, 14, 15], num_layer_list="1,2")
    assert current.placement == Placement(4, (3, 4, 4, 2), (1, 0, 0, 2))


def test_a_layout_given_as_lists_is_read():
    lists = [["embedding", "decoder"], ["decoder"] * 15 + ["mtp"], [], ["loss"]]
    current = job(pipeline_model_parallel_layout=str(lists), mtp_num_layers=1)[2]
    assert current.placement == Placement(4, (1, 15, 0, 0), mtp_position=1)


def test_the_steps_win_over_the_arguments():
    options, layout, _ = job()
    assert read_configuration(options, layout, microbatches=3).global_batch_size == 6


@pytest.mark.parametrize(
    ("launch", "words", "without", "more", "remove"),
    [
        ({}, "--micro-batch-size=4 --micro-batch-size 2 --tensor-model-parallel-size 1", [], "", ""),
        ({"seq_length": 32, "bf16": True}, "--seq-length 32 --bf16", [], "", ""),
        (ENDS, f"{LAYOUT} E(t*4|)*3,t*4L", [], "", f"{FIRST} {LAST}"),
        (INTERLEAVED, f"{LAST} 4", [], f" {CHUNKS} 2", CHUNK_LAYERS),
        (INTERLEAVED, "", [CHUNK_LAYERS], "", CHUNK_LAYERS),
        (BLOCK, "--recompute-num-layers 1", [], "", ""),
        (BLOCK, "--recompute-activations", [], "", "--recompute-num-layers --recompute-method"),
        (
            {**BLOCK, "distribute_saved_activations": True},
            "",
            ["recompute-granularity"],
            "",
            "--recompute-num-layers --recompute-granularity --recompute-method "
            "--distribute-saved-activations",
        ),
        (
            {"recompute_granularity": "selective"},
            FULL.format("block", 1),
            [],
            "",
            "--recompute-activations",
        ),
        ({"versions": NPU}, "--noop-layers 19,0,1,18", [], " --num-layers 20", ""),
        ({"global_batch_size": 2}, "--pipeline-model-parallel-size 8", [], " --global-batch-size 2", ""),
        (
            {"stages": 2, "chunks": 2, "num_layers_per_virtual_pipeline_stage": 4},
            "--overlap-grad-reduce",
            [],
            "",
            "",
        ),
    ],
)
def test_typed_flags_come_back_as_typed_with_what_they_need(launch, words, without, more, remove):
    change = what_if(*job(**launch), words.split(), remove=without).flags
    assert spelled(change) == (words + more, remove)


@pytest.mark.parametrize(
    ("launch", "words", "named"),
    [
        ({}, "--tensor-model-parallel-size 2", "--tensor-model-parallel-size: TP, CP and EP stay"),
        ({"seq_length": 32}, "--seq-length 64", "change of --seq-length"),
        ({}, "--schedules-method dualpipev", "change of --schedules-method"),
        ({}, "--micro_batch_size 2", "Did you mean --micro-batch-size"),
        ({}, "--num-layers 32", "--num-layers 32: it makes another model"),
        ({"data_parallel_size": 2}, "--data-parallel-size 2", "follows from the number of devices"),
        ({"versions": OLD, **INTERLEAVED}, f"{LAST} 4", f"Use {FIRST} 4 too"),
        ({"versions": OLD, "stages": 2}, f"{FIRST} 9 {LAST} 7", "Give only the first"),
        ({"versions": OLD}, f"{CHUNK_LAYERS} 4", "interleaves a single chunk"),
        ({}, "4", "'4' is not a flag"),
        ({}, "--micro-batch-size", "--micro-batch-size needs one value"),
        ({}, "--micro-batch-size -1", "needs a whole number"),
        ({}, "--overlap-grad-reduce true", "takes no value"),
        ({}, "--recompute-method block", "needs --recompute-granularity full"),
        ({}, f"{LAYOUT} E(t*999999999)*999999999L", "is too long"),
        ({}, "--noop-layers 3", "has no --noop-layers"),
        ({}, "--tp-comm-overlap", "--tp-comm-overlap for this job. It needs TP"),
        ({"versions": OLD}, f"{LAYOUT} Et*16|||L", f"Megatron 0.12.1. has no {LAYOUT}"),
        ({"versions": OLD}, FULL.format("uniform", 3), "must divide the layers of every chunk"),
        ({"mtp_num_layers": 1}, FULL.format("uniform", 2), "must be 1 in a model with --mtp-num-layers"),
        ({"optimizer": "muon"}, "--use-distributed-optimizer", "Muon"),
        (
            {"rampup_batch_size": ["2", "2", "100"]},
            "--micro-batch-size 2",
            "--rampup-batch-size, at a batch of 2",
        ),
        ({"rampup_batch_size": ["8", "8", "100"]}, "--global-batch-size 20", "do not lead to"),
        ({"step_batch_size_schedule": "0:4 1B:16"}, f"{CHUNKS} 2", "gives 2 microbatches"),
        ({"eval_global_batch_size": 2}, "--micro-batch-size 2", "--eval-global-batch-size 2"),
        ({"versions": NPU, "first_k_dense_replace": 3}, "--num-layer-list 2,5,5,4", "to other layers"),
        ({"versions": NPU, "num_experts": 4, "moe_layer_freq": 2}, "--noop-layers 0,1,2,19", "another model"),
        ({"versions": NPU, **BLOCK}, "--noop-layers 0,1,18,19", "counts an empty layer"),
        ({**INTERLEAVED, **EXPERT_OVERLAP}, FULL.format("uniform", 1), "full in a job with --overlap-moe"),
        ({"stages": 1, **EXPERT_OVERLAP}, "--pipeline-model-parallel-size 2", "needs interleaving"),
    ],
)
def test_a_refusal_names_its_cause(launch, words, named):
    with pytest.raises(Refusal, match=named):
        what_if(*job(**launch), words.split())


def test_a_rule_that_the_recorded_launch_breaks_does_not_hold_on_its_stack():
    launch = job(stages=2, chunks=2, num_layers_per_virtual_pipeline_stage=4, overlap_p2p_comm=False)
    assert what_if(*launch, ["--micro-batch-size", "2"]).configuration.microbatches == 4


def test_mindspeed_can_count_recomputed_layers_by_stage():
    options, layout, current = job(NPU, **INTERLEAVED, **BLOCK, enable_recompute_layers_per_pp_rank=True)
    assert current.recomputation.layers == 1
    target = dataclasses.replace(current, recomputation=Recomputation(RecomputeMethod.BLOCK, 2))
    assert spelled(flags_for(options, layout, current, target)) == ("--recompute-num-layers 4", "")


BY_BUCKET = {"use_distributed_optimizer": True, "dist_ckpt_optim_fully_reshardable": False}


@pytest.mark.parametrize(
    ("launch", "words", "converts", "numbers"),
    [
        ({}, FULL.format("block", 1), False, NumbersChange.NONE),
        ({}, f"{LAST} 1", False, NumbersChange.ROUNDING),
        ({"ckpt_format": "torch"}, f"{LAST} 1", True, NumbersChange.ROUNDING),
        ({"versions": NPU}, f"{CHUNK_LAYERS} 2", True, NumbersChange.ROUNDING),
        (BY_BUCKET, "--pipeline-model-parallel-size 2", True, NumbersChange.ROUNDING),
        (BY_BUCKET, "--micro-batch-size 2", False, NumbersChange.ROUNDING),
        ({}, "--global-batch-size 32", False, NumbersChange.TRAINING),
    ],
)
def test_consequences(launch, words, converts, numbers):
    options, layout, current = job(**{"ckpt_format": "torch_dist", "train_iters": 9, **launch})
    found = consequences(options, current, what_if(options, layout, current, words.split()).configuration)
    assert (found.convert_checkpoint, found.changes_numbers) == (converts, numbers)
    assert found.changes_length == (numbers is NumbersChange.TRAINING)
