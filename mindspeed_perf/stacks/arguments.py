"""Which of Megatron's and MindSpeed's arguments a run records, and what they say of the model and schedule.

Booleans, numbers and enumerated choices are kept. Other text and lists could hold a path, a key or a
project's name, so they are kept only if they are listed here.
"""

from __future__ import annotations

import enum
import math
import re
from typing import Any, Collection, Mapping, Sequence

from mindspeed_perf.schema.model_shape import ModelShape, count_listed
from mindspeed_perf.stacks.detail_limits import FUSED_SCHEDULES

#: Each of these brings a schedule other than Megatron's 1F1B.
_OTHER_SCHEDULES = (
    *FUSED_SCHEDULES,
    "recompute_in_bubble",
    "recompute_in_advance",
    "optimize_send_recv_comm",
    "optimize_vpp_send_recv_comm",
    "use_nanopipe",
    "dist_train",
)
#: The schedules whose order of backwards follows from their order of forwards.
ORDERED_SCHEDULES = ("none", "1f1b", "interleaved")
#: From 0.21 these parts of the run config overrule the arguments. Only the last has the padded vocabulary.
RUN_CONFIG_PARTS = ("train", "logger", "checkpoint", "tokenizer")
CHUNKS = "virtual_pipeline_model_parallel_size"
SAVE_FOLDER = "save"
#: A job with none of these does not train.
TRAINING_LENGTHS = ("train_iters", "train_samples")
DASHBOARD_INTERVAL = "tensorboard_log_interval"

#: Kept whatever their type. A header also says which of these the stack knows, set or not.
MAIN_ARGUMENTS = (
    *"""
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
    """.split(),  # noqa: SIM905
    *_OTHER_SCHEDULES,
)
# Text and lists that matter, and for which some release's parser gives no choices.
_OTHER_TEXT_AND_LISTS = """
    recompute_modules recompute_module_list offload_modules swap_modules compress_activation compress_ratios
    cp_comm_type hierarchical_context_parallel_sizes context_parallel_algo high_priority_stream_groups
    normalization position_embedding_type rope_type no_rope_freq linear_attention_freq window_attn_skip_freq
    mtp_hybrid_override_pattern csa_compress_ratios index_topk_pattern mrope_section cuda_graph_scope
    cuda_graph_modules moe_aux_loss_coeff moe_router_load_balancing_type moe_router_dtype fp4 fp8_recipe
    params_dtype data_parallel_sharding_strategy distributed_backend lora_target_modules lora_modules_to_save
    virtual_optimizer hccl_group_buffer hccl_op_mode aiqos_mode optimized_mbs_list pp_schedule_list
    muon_coefficient_type shape_order profile_ranks
""".split()  # noqa: SIM905
_LISTED = frozenset((*MAIN_ARGUMENTS, *_OTHER_TEXT_AND_LISTS))

# These differ from rank to rank, or from launch to launch of one job. Megatron sets the last row by
# whether it found a checkpoint.
_OF_ONE_PROCESS = re.compile(
    r"""^_ | ^(rank|iteration|ckpt_step|do_train|do_valid|do_test)$
    | ^(curr|current|consumed|skipped)_ | _so_far$ | (^|_)(port|pid|start_time|timestamp)$
    | ^(local|global|node|group|dp|tp|pp|cp|ep|\w+_parallel)_rank$
    | ^(finetune|no_load_optim|no_load_rng|load_optim|load_rng|exit_on_missing_checkpoint)$""",
    re.VERBOSE,
)
# A number or a choice under such a name may still be a secret, or say whose job this is.
_PRIVATE = re.compile(
    r"(^|_)(keys?|token|secret|password|passwd|pin|id|project|entity|name|user|account|team|cluster"
    r"|path|dir|folder|file|url|uri|host|addr|bucket|datasets?)$|^(wandb|mlflow|comet)_"
)
_A_COUNT = re.compile(r"^(num|max|min)_|_per_")
_ONE_WORD = re.compile(r"[\w.+-]{1,64}")
_GATED_ACTIVATIONS = ("gated_linear_unit", "swiglu", "geglu", "quick_geglu")
# The names that `TransformerConfig` has for these arguments.
_CONFIG_NAMES = {"num_moe_experts": "num_experts"}


def recorded(values: Mapping[str, Any], choices: Mapping[str, Collection[Any]]) -> dict[str, Any]:
    """The arguments to store, as JSON values. `choices` has the values that each argument may take."""
    kept = {}
    for name, value in values.items():
        if value is None or _OF_ONE_PROCESS.search(name):
            continue
        if name in _LISTED or isinstance(value, bool) or _is_harmless(name, value, choices.get(name, ())):
            kept[name] = _as_json(value)
    return kept


def forgotten_switches(command_line: Sequence[str]) -> dict[str, bool]:
    """Flags whose effect other flags have too, and of which Megatron's checks leave no other trace."""
    switches = {"recompute_activations": "--recompute-activations" in command_line}
    if "--no-overlap-p2p-communication" in command_line:
        switches["no_overlap_p2p_communication"] = True
    return switches


def parser_choices(parser: Any) -> dict[str, Collection[Any]]:
    return {action.dest: action.choices for action in getattr(parser, "_actions", ()) if action.choices}


def config_values(config: Any) -> dict[str, Any]:
    """A `TransformerConfig`, under the names of the arguments."""
    return {_CONFIG_NAMES.get(name, name): value for name, value in vars(config).items()}


def config_choices(config: Any) -> dict[str, Collection[Any]]:
    """The words in each field's `Literal[...]`, whose annotation may be a type or text."""
    fields = getattr(config, "__dataclass_fields__", {})
    return {name: re.findall(r"""['"]([^'"]+)['"]""", str(field.type)) for name, field in fields.items()}


def model_shape(values: Mapping[str, Any]) -> ModelShape:
    if not values.get("num_layers"):
        return ModelShape.from_values(values)
    shape = dict(values)
    # The arguments have a number of groups even when it is not used. A config has no such switch.
    if values.get("group_query_attention") is False:
        shape["num_query_groups"] = values.get("num_attention_heads")
    gates = [values[name] for name in _GATED_ACTIVATIONS if values.get(name) is not None]
    shape["gated_linear_unit"] = any(gates) if gates else None
    shape["noop_layers"] = count_listed(values.get("noop_layers"))
    shape["mtp_num_layers"] = values.get("mtp_num_layers") or 0
    shape["num_experts"] = values.get("num_experts") or 0
    if not shape["num_experts"]:
        shape.update(moe_router_topk=None, moe_ffn_hidden_size=None, moe_shared_expert_intermediate_size=None)
    return ModelShape.from_values(shape)


def schedule_name(values: Mapping[str, Any], stages: int, chunks: int) -> str:
    for other in (values.get("schedules_method"), *(name for name in _OTHER_SCHEDULES if values.get(name))):
        if other:
            return str(other)
    if stages == 1:
        return "none"
    return "1f1b" if chunks == 1 else "interleaved"


def _is_harmless(name: str, value: Any, choices: Collection[Any]) -> bool:
    if _PRIVATE.search(name) and not _A_COUNT.search(name):
        return False
    if isinstance(value, (list, tuple)):
        return bool(value) and all(_is_choice(item, choices) for item in value)
    return isinstance(value, (int, float)) or _is_choice(value, choices)


def _is_choice(value: Any, choices: Collection[Any]) -> bool:
    if isinstance(value, enum.Enum) or type(value).__name__ == "dtype":
        return True
    return isinstance(value, str) and bool(_ONE_WORD.fullmatch(value)) and value in list(choices)


def _as_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (set, frozenset)):
        return sorted(map(_as_json, value), key=str)
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))  # An address differs in every process.
