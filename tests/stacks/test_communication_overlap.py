import pytest

from mindspeed_perf.stacks.communication_overlap import overlap_flags
from mindspeed_perf.stacks.launch_options import LaunchOptions
from tests.support.launch import TINY_MODEL_FLAGS, run_python

NPU = {"mindspeed_llm": "2.3.0"}
TP = {"sequence_parallel": True, "transformer_impl": "transformer_engine", "tp_comm_overlap": False}
EP = {"moe_token_dispatcher_type": "alltoall", "moe_grouped_gemm": True, "moe_alltoall_overlap_comm": False}


@pytest.mark.parametrize(
    ("axis", "arguments", "versions", "flags"),
    [
        ("dp", {}, {}, ()),
        ("dp", {"overlap_grad_reduce": False, "use_torch_fsdp2": True}, {}, ()),
        ("tp", {**TP, "variable_seq_lengths": True}, {}, ()),
        ("tp", {**TP, "use_ascend_mc2": False}, NPU, ("--use-ascend-mc2",)),
        ("tp", {**TP, "use_ascend_mc2": False, "num_experts": 8}, NPU, ()),
        ("ep", EP, NPU, ("--moe-alltoall-overlap-comm",)),
        ("ep", {**EP, "moe_grouped_gemm": False}, NPU, ()),
    ],
)
def test_only_a_flag_that_the_stack_has_and_accepts_is_advised(axis, arguments, versions, flags):
    assert overlap_flags(LaunchOptions(arguments, (), versions, 1, 1), axis).add == flags


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.17.1", "0.21.0"])
def test_megatron_accepts_each_flag_and_then_none_is_left_to_advise(release):
    """Those for cheaper checkpoints too, which share the process."""
    experts = "--num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --bf16"
    experts += " --disable-bias-linear"
    launches = [
        ("dp", "", 1),
        ("dp", "--use-distributed-optimizer", 2),
        ("dp", "--use-distributed-optimizer --overlap-grad-reduce", 1),
        ("tp", "--tensor-model-parallel-size 2", 0),
        ("tp", "--tensor-model-parallel-size 2 --sequence-parallel --transformer-impl transformer_engine", 1),
        ("pp", "--pipeline-model-parallel-size 4 --num-layers 8", 0),
        (
            "pp",
            "--pipeline-model-parallel-size 4 --num-layers 8 --num-layers-per-virtual-pipeline-stage 1 "
            "--no-overlap-p2p-communication",
            1,
        ),
        ("ep", experts, 1),
        ("ep", experts + " --pipeline-model-parallel-size 2", 0),
    ]
    # With the number of words advised for asynchronous saves, and whether the interval can go from 10 to 50.
    saves = [
        ("", 2, True),
        ("--use-distributed-optimizer --save-retain-interval 100", 2, True),
        ("--save-retain-interval 120", 2, False),
        ("--ckpt-format torch", 5, True),
        ("--ckpt-format torch --use-distributed-optimizer --load saved", 5, True),
        ("--use-torch-fsdp2 --ckpt-format torch_dcp --untie-embeddings-and-output-weights", 2, True),
        ("--use-megatron-fsdp --ckpt-format fsdp_dtensor --use-distributed-optimizer", 2, True),
    ]
    code = f"""
        import contextlib, io, os, sys
        from mindspeed_perf import cpu_mode
        cpu_mode.enable()
        from megatron.training import argument_utils, arguments, utils
        from mindspeed_perf.stacks.arguments import recorded
        from mindspeed_perf.stacks.checkpoint_flags import rarer_saves, saving_of
        from mindspeed_perf.stacks.communication_overlap import overlap_flags
        from mindspeed_perf.stacks.launch_options import LaunchOptions

        def checked(flags):
            connections = "8" if any("fsdp" in flag for flag in flags) else "1"
            os.environ.update(WORLD_SIZE="4", CUDA_DEVICE_MAX_CONNECTIONS=connections)
            sys.argv = ["job", *{TINY_MODEL_FLAGS!r}, "--global-batch-size", "32", *flags]
            with contextlib.redirect_stdout(io.StringIO()):
                args = arguments.validate_args(arguments.parse_args())
                arguments.core_transformer_config_from_args(args)
                if {release!r} == "0.21.0":  # Its rules for checkpoints have moved out of validate_args.
                    argument_utils.checkpoint_config_from_args(args).validate()
            choices = dict(transformer_impl=[args.transformer_impl])
            sizes = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size or 1
            return LaunchOptions(recorded(vars(args), choices), (), dict(megatron={release!r}), *sizes)

        for axis, flags, count in {launches!r}:
            add, remove = overlap_flags(checked(flags.split()), axis)
            assert len(add + remove) == count, (flags, add, remove)
            if count:
                changed = [word for word in flags.split() if word not in remove] + list(add)
                assert overlap_flags(checked(changed), axis) == ((), ()), changed

        for flags, count, can_be_rarer in {saves!r}:
            words = ["--save", "saved", "--save-interval", "10", *flags.split()]
            options = checked(words)
            saving, rarer = saving_of(options), rarer_saves(options, 10, 50).add
            assert (len(saving.asynchronous_flags.add), bool(rarer)) == (count, can_be_rarer), flags
            # As if the user had installed the package wherever the advice names it.
            utils.has_nvrx_checkpointing_async_support = lambda: saving.needs_package
            changed = checked([*words, *saving.asynchronous_flags.add, *rarer])
            assert saving_of(changed).is_asynchronous and changed.arguments["ckpt_format"] != "torch", flags
            assert changed.save_interval == (50 if rarer else 10), flags
        """
    run_python(code, megatron=release, warm=True).check()
