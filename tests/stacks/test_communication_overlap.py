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
def test_megatron_accepts_each_flag_and_then_none_is_left_to_advise():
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
    code = f"""
        import contextlib, io, os, sys
        from mindspeed_perf import cpu_mode
        cpu_mode.enable()
        from megatron.training import arguments
        from mindspeed_perf.stacks.arguments import recorded
        from mindspeed_perf.stacks.communication_overlap import overlap_flags
        from mindspeed_perf.stacks.launch_options import LaunchOptions

        def advice(axis, flags):
            os.environ.update(WORLD_SIZE="4", CUDA_DEVICE_MAX_CONNECTIONS="1")
            sys.argv = ["job", *{TINY_MODEL_FLAGS!r}, "--global-batch-size", "32", *flags]
            with contextlib.redirect_stdout(io.StringIO()):
                args = arguments.validate_args(arguments.parse_args())
                arguments.core_transformer_config_from_args(args)
            choices = dict(transformer_impl=[args.transformer_impl])
            sizes = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size or 1
            return overlap_flags(LaunchOptions(recorded(vars(args), choices), (), dict(), *sizes), axis)

        for axis, flags, count in {launches!r}:
            add, remove = advice(axis, flags.split())
            assert len(add + remove) == count, (flags, add, remove)
            if count:
                changed = [word for word in flags.split() if word not in remove] + list(add)
                assert advice(axis, changed) == ((), ()), changed
        """
    run_python(code, megatron="0.17.1", warm=True).check()
