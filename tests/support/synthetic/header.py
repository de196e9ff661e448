"""The header of a simulated rank's step file."""

from tests.support.synthetic.faults import Checkpoints
from tests.support.synthetic.memory import TOTAL_BYTES
from tests.support.synthetic.simulation import MICRO_BATCH_SIZE, SEQ_LENGTH

# What Megatron 0.17 knows and leaves unset.
_UNSET_ARGUMENTS = (
    "virtual_pipeline_model_parallel_size",
    "num_layers_per_virtual_pipeline_stage",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "pipeline_model_parallel_layout",
    "num_experts",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
)


def header(job, rank):
    stage, dp_rank, tp_rank = job.place_of(rank)
    arguments, start_s = _arguments(job), job.start_s + job.clock_error_s(rank)
    return {
        "type": "run",
        "format": job.format,
        "launch": job.launch,
        "agreed": True,
        "start_s": start_s,
        **({"process_start_s": start_s - job.startup_s} if job.startup_s and job.format > 1 else {}),
        "rank": rank,
        "world_size": job.world_size,
        "host": job.host_of(rank),
        "node": str(rank // job.ranks_per_host),
        "pid": 1000 + rank,
        "model_name": "simulated",
        "device": {
            "kind": "cuda",
            "index": rank % job.ranks_per_host,
            "name": "Simulated",
            "total_bytes": TOTAL_BYTES,
            **job.device,
        },
        "layout": {
            "prev_rank": job.rank_at(stage - 1, dp_rank, tp_rank),
            "next_rank": job.rank_at(stage + 1, dp_rank, tp_rank),
            **{"tp_rank": tp_rank, "tp_size": job.tp, "pp_rank": stage, "pp_size": job.stages},
            **{
                "dp_rank": dp_rank,
                "dp_size": job.dp,
                "cp_rank": 0,
                "cp_size": 1,
            },
            **{"ep_rank": dp_rank % job.ep, "ep_size": job.ep},
        },
        "chunks": job.chunks,
        "schedule": "none" if job.stages == 1 else "1f1b" if job.chunks == 1 else "interleaved",
        "versions": {
            **{"mindspeed_perf": "0.1.0", "python": "3.11.7", "torch": "2.7.1", "megatron": "0.17.1"},
            **dict.fromkeys(("torch_npu", "mindspeed", "mindspeed_llm")),
            **job.versions,
        },
        "arguments": {name: value for name, value in arguments.items() if value is not None},
        "accepts": [*arguments, "num_virtual_stages_per_pipeline_rank"],
        "settings": job.settings,
    }


def _arguments(job):
    arguments = {
        **dict.fromkeys(_UNSET_ARGUMENTS),
        "num_layers": job.layer_count,
        "hidden_size": 4096,
        "ffn_hidden_size": 16384,
        "num_attention_heads": 32,
        "seq_length": SEQ_LENGTH,
        "padded_vocab_size": 32000,
        "untie_embeddings_and_output_weights": not job.tied_embeddings,
        "micro_batch_size": MICRO_BATCH_SIZE,
        "global_batch_size": int(job.microbatches_by_step[-1]) * MICRO_BATCH_SIZE * job.dp,
        "bf16": True,
        "tensor_model_parallel_size": job.tp,
        "pipeline_model_parallel_size": job.stages,
        "data_parallel_size": job.dp,
        "context_parallel_size": 1,
        "expert_model_parallel_size": job.ep,
        "account_for_embedding_in_pipeline_split": False,
        "account_for_loss_in_pipeline_split": False,
        "use_distributed_optimizer": False,
        "overlap_grad_reduce": False,
        "overlap_param_gather": False,
        "overlap_p2p_comm": job.overlap_p2p,
        "variable_seq_lengths": False,
        "num_workers": 2,
        "ckpt_format": "torch_dist",
        "manual_gc": False,
        "empty_unused_memory_level": 0,
    }
    if job.chunks > 1:
        arguments["virtual_pipeline_model_parallel_size"] = job.chunks
        arguments["num_layers_per_virtual_pipeline_stage"] = job.layer_count // (job.stages * job.chunks)
    if job.ep > 1:
        arguments.update(num_experts=4 * job.ep, moe_router_load_balancing_type="none")
    if job.eval_every:
        arguments["eval_interval"] = job.eval_every
    for saves in job.planted(Checkpoints):
        arguments.update(save_interval=saves.every_steps, async_save=False)
    if job.layer_split:
        arguments["decoder_first_pipeline_num_layers"] = job.layer_split[0]
        arguments["decoder_last_pipeline_num_layers"] = job.layer_split[-1]
    return {**arguments, **job.arguments}
