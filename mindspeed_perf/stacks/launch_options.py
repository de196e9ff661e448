"""What a job was launched with, and what that means on its stack. Advice is built on this."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Collection, Mapping, NamedTuple, Sequence

from mindspeed_perf.stacks.memory_options import MANUAL_GC

LOADER_WORKERS_FLAG = "--num-workers"
MANUAL_GC_FLAG, MANUAL_GC_INTERVAL_FLAG = "--manual-gc", "--manual-gc-interval"
MICRO_BATCH_FLAG, GLOBAL_BATCH_FLAG = "--micro-batch-size", "--global-batch-size"
_RECOMPUTING = (
    *("recompute_granularity", "recompute_num_layers", "moe_layer_recompute"),
    *("recompute_activation_function", "recompute_norm"),
)
# Megatron refuses CUDA_DEVICE_MAX_CONNECTIONS=1 with FSDP, and with UCC between pipeline stages.
_NEEDS_SEVERAL_CONNECTIONS = re.compile(
    r"--use-(torch-fsdp2|custom-fsdp|megatron-fsdp)( |$)|--pipeline-model-parallel-comm-backend[ =]ucc"
)


class FlagChange(NamedTuple):
    #: Words for the command line: flags with their values.
    add: tuple[str, ...] = ()
    #: Flags of the recorded launch that must go, without their values.
    remove: tuple[str, ...] = ()


def flag_of(argument: str) -> str:
    return "--" + argument.replace("_", "-")


def needs_several_connections(command_line: Sequence[str]) -> bool:
    return _NEEDS_SEVERAL_CONNECTIONS.search(" ".join(command_line)) is not None


@dataclass(frozen=True)
class LaunchOptions:
    #: By Megatron's name for each, as in `args`.
    arguments: Mapping[str, Any]
    #: Of the arguments that only some releases have, those that this one has.
    accepts: Collection[str]
    versions: Mapping[str, Any]
    stages: int
    chunks: int
    #: A ramp-up or a schedule of batch sizes has ended, and a checkpoint lies beyond it.
    resumes_at_full_batch: bool = False

    def count(self, argument: str) -> int | None:
        """The argument, if it is a positive integer."""
        value = self.arguments.get(argument)
        return value if isinstance(value, int) and 0 < value < 2**31 else None

    @property
    def is_mindspeed_llm(self) -> bool:
        """Not told by --num-layer-list: MindSpeed alone has a flag of that name, for its pipeline tuner."""
        return bool(self.versions.get("mindspeed_llm"))

    @property
    def is_mindspeed(self) -> bool:
        return self.is_mindspeed_llm or any(map(self.versions.get, ("mindspeed", "torch_npu")))

    @property
    def checkpoint_is_tied_to_split(self) -> bool:
        """Only a distributed checkpoint loads into another split."""
        distributed = self.arguments.get("ckpt_format") in ("torch_dist", "zarr", "fsdp_dtensor")
        return self.is_mindspeed_llm or not distributed

    @property
    def has_experts(self) -> bool:
        return bool(self.arguments.get("num_experts"))

    @property
    def alternates_experts(self) -> bool:
        return self.has_experts and self.arguments.get("moe_layer_freq") not in (None, 1, -1, "1")

    @property
    def is_hybrid(self) -> bool:
        return any(map(self.arguments.get, ("is_hybrid_model", "hybrid_override_pattern")))

    @property
    def layers_are_alike(self) -> bool:
        starts_dense = self.has_experts and self.arguments.get("first_k_dense_replace")
        recomputes_some = self.arguments.get("recompute_method") == "block"
        return not (starts_dense or self.alternates_experts or recomputes_some or self.is_hybrid)

    @property
    def parameter_bytes(self) -> int:
        """A run that does not say counts as bf16."""
        return 4 if self.arguments.get("bf16") is False and not self.arguments.get("fp16") else 2

    @property
    def gradient_bytes(self) -> int:
        by_default = not (self.arguments.get("fp16") or self.arguments.get("grad_reduce_in_bf16"))
        in_fp32 = self.arguments.get("accumulate_allreduce_grads_in_fp32", by_default)
        return 4 if in_fp32 else self.parameter_bytes

    @property
    def expert_tensor_shards(self) -> int | None:
        return self.count("expert_tensor_parallel_size")

    @property
    def recomputes(self) -> bool:
        return any(map(self.arguments.get, _RECOMPUTING))

    @property
    def recomputes_by_stage(self) -> bool:
        """`block` counts one chunk's layers. With this flag of MindSpeed's, it counts a stage's."""
        return bool(self.arguments.get("enable_recompute_layers_per_pp_rank"))

    @property
    def overlaps_gradient_sync(self) -> bool:
        return bool(self.arguments.get("overlap_grad_reduce"))

    @property
    def collects_garbage_manually(self) -> bool:
        return bool(self.arguments.get(MANUAL_GC))

    @property
    def loader_workers(self) -> int | None:
        """None if the loop has no such flag."""
        return (self.count("num_workers") or 0) if "num_workers" in self.arguments else None

    @property
    def planned_steps(self) -> int | None:
        """The job's last step. From a number of samples it is too low if the batch size ramps up."""
        samples, batch_size = self.count("train_samples"), self.count("global_batch_size")
        return self.count("train_iters") or (samples // batch_size if samples and batch_size else None)

    @property
    def save_interval(self) -> int | None:
        return self.count("save_interval")

    @property
    def micro_batch_size(self) -> int | None:
        return self.count("micro_batch_size")

    @property
    def embedding_in_layers(self) -> float:
        """Roughly how many layers have as many parameters as the embedding."""
        hidden, vocabulary = self.count("hidden_size"), self.count("padded_vocab_size")
        return vocabulary / (12 * hidden) if hidden and vocabulary else 0.0
