"""Where Megatron and MindSpeed keep what we hook, in any release. A target that is absent is passed over."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    module: str
    #: A name in the module, or `Class.method`.
    path: str


def _in_each(modules: tuple[str, ...], *paths: str) -> tuple[Target, ...]:
    return tuple(Target(module, path) for module in modules for path in paths)


GLOBAL_VARS_MODULES = ("megatron.training.global_vars", "megatron.global_vars")
_ARGUMENT_MODULES = ("megatron.training.arguments", "megatron.arguments")
_TIMER_MODULES = ("megatron.core.timers", "megatron.timers")
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_GRAPHS = "megatron.core.full_cuda_graph"
# MindSpeed-LLM's loops hold copies of Megatron's functions, which may differ from them.
_TRAINING_MODULES = (
    "megatron.training.training",
    "megatron.training",
    "mindspeed_llm.training.training",
    "modellink.training.training",
    "modellink.training",
)
#: Hooks go in as each of these loads. They are concrete modules, since import hooks never fire for
#: `megatron`, which is a namespace package.
EARLY_MODULES = (
    *_TIMER_MODULES,
    *GLOBAL_VARS_MODULES,
    *_ARGUMENT_MODULES,
    "megatron.microbatches",
    "megatron.training.microbatches",
    "megatron.core.num_microbatches_calculator",
    _SCHEDULES,
    _GRAPHS,
)

TIMER_CLASS = _in_each(_TIMER_MODULES, "Timer")
TIMER_LOOKUP = _in_each(_TIMER_MODULES, "Timers.__call__")
TIMERS_WRITE = _in_each(_TIMER_MODULES, "Timers.write")
SET_TIMERS = _in_each(GLOBAL_VARS_MODULES, "_set_timers")
#: It returns the parser, to which MindSpeed and the script then add their own arguments.
ADDING_ARGUMENTS = _in_each(_ARGUMENT_MODULES, "_add_network_size_args")

TRAIN_STEP = _in_each(_TRAINING_MODULES, "train_step")
EVALUATE = _in_each(_TRAINING_MODULES, "evaluate")
SAVE_CHECKPOINT = _in_each(
    ("megatron.training.checkpointing", "megatron.checkpointing", *_TRAINING_MODULES), "save_checkpoint"
)
#: Not hooked, but looked for in the stack of an exit.
LOAD_CHECKPOINT_NAME = "load_checkpoint"
SCHEDULES = _in_each(
    (_SCHEDULES,),
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
)
FULL_ITERATION_GRAPH = (Target(_GRAPHS, "FullCudaGraphWrapper.__call__"),)

PIPELINE_TRANSFER = _in_each(
    ("megatron.core.pipeline_parallel.p2p_communication",), "_communicate", "P2PCommunicator._communicate"
)
PARAM_GATHER_WAIT = (
    *_in_each(
        ("megatron.core.distributed.param_and_grad_buffer",),
        "_ParamAndGradBucketGroup.finish_param_sync",
        "ParamAndGradBucketGroup.finish_param_sync",
    ),
    Target("megatron.core.optimizer.distrib_optimizer", "DistributedOptimizer._finish_param_sync_helper"),
)
_RECOMPUTATION_MODULES = (
    "megatron.core.tensor_parallel.random",
    "megatron.core.activation_policy.recompute.checkpointing",
)
#: Each finds the forward to repeat in its context's `run_function`.
CHECKPOINT_BACKWARD = (
    *_in_each((*_RECOMPUTATION_MODULES, "torch.utils.checkpoint"), "CheckpointFunction.backward"),
    *_in_each(
        ("transformer_engine.pytorch.distributed", "mindspeed.te.pytorch.fp8.checkpoint"),
        "_CheckpointFunction.backward",
    ),
)
#: Each computes a discarded output again.
RECOMPUTE_OUTPUT = (
    *_in_each(_RECOMPUTATION_MODULES, "CheckpointWithoutOutput._recompute", "_RecomputeRegion.rebuild"),
    *_in_each(
        ("mindspeed.core.tensor_parallel.random", "mindspeed.core.memory.recompute.recompute_common"),
        "CheckpointWithoutOutput.recompute",
    ),
)
_GRAPH_CLASSES = {
    "torch.cuda.graphs": "CUDAGraph",
    "torch.accelerator.graphs": "Graph",
    "torch_npu.npu.graphs": "NPUGraph",
}
CAPTURE_BEGIN = tuple(Target(module, f"{name}.capture_begin") for module, name in _GRAPH_CLASSES.items())
CAPTURE_END = tuple(Target(module, f"{name}.capture_end") for module, name in _GRAPH_CLASSES.items())
EXITS = (Target("sys", "exit"), Target("builtins", "exit"))
MINDSPEED_PATCHER = _in_each(
    ("mindspeed.patch_utils",),
    "MindSpeedPatchesManager.apply_patches",
    "MindSpeedPatchesManager.remove_patches",
)
