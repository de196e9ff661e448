"""What a run's header says: the host, this rank's place, the versions and the arguments."""

from __future__ import annotations

import os
import platform
import socket
import sys
from typing import Any, Sequence

from mindspeed_perf import __version__
from mindspeed_perf.runtime import device, job, notices
from mindspeed_perf.runtime.recording.settings import DIR
from mindspeed_perf.runtime.settings import Setting
from mindspeed_perf.stacks import installation, releases

# An allow-list, so that no key, token or private path is ever stored.
_ARGUMENTS = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups seq_length padded_vocab_size
    swiglu untie_embeddings_and_output_weights multi_latent_attention mtp_num_layers transformer_impl
    num_experts moe_router_topk moe_layer_freq first_k_dense_replace moe_token_dispatcher_type
    is_hybrid_model hybrid_override_pattern hybrid_layer_pattern window_size
    micro_batch_size global_batch_size rampup_batch_size step_batch_size_schedule train_iters train_samples
    fp16 bf16 fp8 optimizer use_distributed_optimizer use_flash_attn use_legacy_models use_mcore_models
    tensor_model_parallel_size pipeline_model_parallel_size data_parallel_size context_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size sequence_parallel
    virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage
    num_virtual_stages_per_pipeline_rank microbatch_group_size_per_vp_stage
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers pipeline_model_parallel_layout
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split standalone_embedding_stage
    num_layer_list noop_layers pipeline_num_transformer_layers
    schedules_method dualpipev_dw_detach use_multiparameter_pipeline_model_parallel tp_2d
    recompute_granularity recompute_method recompute_num_layers
    overlap_grad_reduce overlap_param_gather overlap_p2p_comm variable_seq_lengths no_pad_to_seq_lengths
    num_workers dataloader_type stage lora_r ckpt_format async_save save_interval eval_interval log_interval
    manual_gc manual_gc_interval empty_unused_memory_level timing_log_level
""".split()  # noqa: SIM905
# Each of these brings a schedule other than Megatron's 1F1B.
_OTHER_SCHEDULES = (
    "overlap_moe_expert_parallel_comm",
    "moe_fb_overlap",
    "recompute_in_bubble",
    "recompute_in_advance",
    "optimize_send_recv_comm",
    "optimize_vpp_send_recv_comm",
    "use_nanopipe",
    "dist_train",
)
# Kept as well, since `schedule` names one and DualPipeV can run with the MoE overlap.
_ARGUMENTS += _OTHER_SCHEDULES
_AXES = {
    "tp": "tensor_model_parallel",
    "pp": "pipeline_model_parallel",
    "dp": "data_parallel",
    "cp": "context_parallel",
    "ep": "expert_model_parallel",
}


def describe(settings: Sequence[Setting], chunks: int | None = None) -> dict[str, Any]:
    backend, megatron = device.current(), releases.installed()
    distributed = sys.modules["torch"].distributed
    met = distributed.is_available() and distributed.is_initialized()
    layout = _layout()
    chunks = chunks or job.option("virtual_pipeline_model_parallel_size") or 1
    options = {name: job.option(name) for name in _ARGUMENTS}
    return {
        "rank": notices.rank(),
        "world_size": distributed.get_world_size() if met else int(os.environ.get("WORLD_SIZE") or 1),
        "host": socket.gethostname(),
        "node": os.environ.get("GROUP_RANK"),
        "pid": os.getpid(),
        "model_name": os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0] or "model",
        "device": {
            "kind": backend.kind,
            "index": backend.index(),
            "name": backend.name() if backend.is_initialized() else None,
            "total_bytes": backend.total_bytes() if backend.is_initialized() else None,
        },
        "layout": layout,
        "chunks": chunks,
        "schedule": _schedule(layout.get("pp_size") or 1, chunks),
        "versions": {
            "mindspeed_perf": __version__,
            "python": platform.python_version(),
            "torch": str(sys.modules["torch"].__version__),
            "megatron": megatron and megatron.version,
            **{name: _loaded_version(name) for name in ("torch_npu", "mindspeed")},
            "mindspeed_llm": _loaded_version("mindspeed_llm") or _loaded_version("modellink"),
            **backend.toolkit(),
        },
        "arguments": {name: _plain(value) for name, value in options.items() if value is not None},
        # What the stack could be told, whether or not it was.
        "accepts": [name for name in _ARGUMENTS if hasattr(job.arguments(), name)],
        "settings": {
            setting.variable: os.environ[setting.variable]
            for setting in settings
            if setting is not DIR and os.environ.get(setting.variable)
        },
    }


def _layout() -> dict[str, int | None]:
    getters = {
        "prev_rank": "pipeline_model_parallel_prev_rank",
        "next_rank": "pipeline_model_parallel_next_rank",
    }
    for axis, stem in _AXES.items():
        getters.update({f"{axis}_rank": f"{stem}_rank", f"{axis}_size": f"{stem}_world_size"})
    state = sys.modules.get("megatron.core.parallel_state")
    layout = {}
    for key, getter in getters.items():
        try:
            layout[key] = int(getattr(state, f"get_{getter}")())
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            continue  # This release lacks the axis, or the job has not set it up.
    return {key: layout.get(key) for key in getters}


def _schedule(stages: int, chunks: int) -> str:
    other = job.option("schedules_method") or next(
        (name for name in _OTHER_SCHEDULES if job.option(name)), None
    )
    return str(other or ("none" if stages == 1 else "1f1b" if chunks == 1 else "interleaved"))


def _loaded_version(package: str) -> str | None:
    return installation.package_version(package) if package in sys.modules else None


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple, set)):
        return [_plain(item) for item in value]
    return value if isinstance(value, (bool, int, float, str)) else str(value)
