"""Writes a simulated job's files as the recorder would."""

import json
from pathlib import Path

import numpy as np

from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX, segment_name
from mindspeed_perf.schema.spans import KIND_KEYS, SPAN_FIELDS, SpanKind
from tests.support.synthetic.detail_files import DetailFiles
from tests.support.synthetic.simulation import MICRO_BATCH_SIZE, SEQ_LENGTH

GIB = 2**30
TOTAL_BYTES = 80 * GIB
RECORD = np.dtype([(name, "<" + code) for name, code in SPAN_FIELDS])
_HOST_ONLY = (SpanKind.BATCH, SpanKind.GC, SpanKind.CLEANING)
_NOT_SUMMED_ON_DEVICE = (*_HOST_ONLY, SpanKind.OTHER)
_OVERHEAD_MS_PER_SPAN = 0.005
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


def write_files(folder, job, outcome):
    for stage in outcome.stages:
        names = ["(other)", *dict.fromkeys(span.name for span in stage.spans)]
        records, present = _records(job, stage, names)
        details = DetailFiles(job, stage, names, records)
        for dp_rank, tp_rank in np.ndindex(job.dp, job.tp):
            rank = job.rank_at(stage.index, dp_rank, tp_rank)
            home = Path(folder, f"rank-{rank:05d}")
            home.mkdir(parents=True, exist_ok=True)
            own = np.s_[:, :, dp_rank, tp_rank]
            spans, kept = records[own].T, present[own].T
            elapsed_s = (outcome.origins_ms + stage.begin_ms[:, dp_rank, tp_rank]) / 1e3
            starts_s = job.start_s + elapsed_s + job.clock_error_s(rank, elapsed_s)
            step_ms = stage.step_ms[:, dp_rank, tp_rank]
            places = _write_segments(home, job, spans, kept)
            lines = [
                _header(job, rank),
                {"type": "names", "first": 0, "names": names},
                *_step_lines(job, stage, spans, kept, starts_s, step_ms, places),
            ]
            details.write(home, rank, kept, lines)
            text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
            (home / (job.launch + STEPS_SUFFIX)).write_text(text)
            beat = _heartbeat(job, starts_s[-1] + step_ms[-1] / 1e3)
            (home / (job.launch + HEARTBEAT_SUFFIX)).write_text(json.dumps(beat))


def _records(job, stage, names):
    """Spans by steps by DP ranks by TP ranks, and which of them occurred."""
    records = np.zeros((len(stage.spans), *stage.costs.shape), RECORD)
    present = np.empty(records.shape, bool)
    records["step"] = job.first_step + np.arange(job.steps).reshape(-1, 1, 1)
    for index, span in enumerate(stage.spans):
        row = records[index]
        row["name"] = names.index(span.name)
        for key in ("kind", "chunk", "flags", "microbatch", "detail"):
            row[key] = getattr(span, key)
        row["host_start_ms"], row["host_ms"] = span.start_ms, span.length_ms
        on_device = (np.nan, np.nan) if span.kind in _HOST_ONLY else (span.start_ms, span.length_ms)
        row["device_start_ms"], row["device_ms"] = on_device
        present[index] = span.present
    return records, present


def _write_segments(home, job, spans, kept):
    counts = kept.sum(axis=1).tolist()
    oldest = 0 if job.steps_with_spans is None else max(0, job.steps - job.steps_with_spans)
    edges = sorted({*range(0, job.steps, job.segment_steps), oldest, job.steps})
    places = []
    for segment, (first, end) in enumerate(zip(edges, edges[1:]), start=1):
        if first >= oldest:
            # As plain bytes, numpy copies whole records rather than field by field.
            whole = spans[first:end].view(f"V{RECORD.itemsize}")
            whole[kept[first:end]].tofile(home / segment_name(job.launch, segment))
        offset = 0
        for count in counts[first:end]:
            places.append([segment, offset, count])
            offset += count
    return places


def _step_lines(job, stage, spans, kept, starts_s, step_ms, places):
    kinds = spans["kind"][0]
    lengths_ms = np.where(kept, spans["host_ms"], 0).astype(float)
    host = {kind: lengths_ms[:, kinds == kind].sum(axis=1) for kind in set(kinds.tolist()) - {SpanKind.OTHER}}
    occurred = {kind: kept[:, kinds == kind].any(axis=1).tolist() for kind in host}
    device = {kind: ms for kind, ms in host.items() if kind not in _NOT_SUMMED_ON_DEVICE}
    device[SpanKind.FORWARD] = host[SpanKind.FORWARD] - host.get(SpanKind.DATA, 0)
    sums = {
        key: {kind: ms.round(3).tolist() for kind, ms in by_kind.items()}
        for key, by_kind in (("device_ms", device), ("host_ms", host))
    }
    first, last = np.flatnonzero(np.isin(kinds, (SpanKind.FORWARD, SpanKind.BACKWARD)))[[0, -1]]
    begins_ms = spans["host_start_ms"].astype(float)
    pipeline_ms = (begins_ms[:, last] + lengths_ms[:, last] - begins_ms[:, first]).round(3).tolist()
    retries = kept[:, kinds == SpanKind.CLEANING].sum(axis=1).cumsum().tolist()
    reads = kept[0, kinds == SpanKind.DATA].any()
    memory = _memory(job, stage)
    for row, (start_s, ms) in enumerate(zip(starts_s.round(6).tolist(), step_ms.round(3).tolist())):
        step = job.first_step + row
        yield {
            "type": "step",
            "step": step,
            "start_s": start_s,
            "step_ms": ms,
            "pipeline_ms": pipeline_ms[row],
            "loss": 2 + 9 / (1 + step / 10) if stage.index == job.stages - 1 else None,
            "microbatches": job.microbatches,
            "tokens": job.microbatches * MICRO_BATCH_SIZE * SEQ_LENGTH if reads else None,
            "batch_size": job.microbatches * MICRO_BATCH_SIZE * job.dp,
            "train_ms": round(ms - job.gap_ms, 3),
            "memory": {**memory, "alloc_retries": retries[row]},
            **({"last": True} if row == job.steps - 1 and job.state == "finished" else {}),
            **{
                key: {KIND_KEYS[kind]: each[row] for kind, each in by_kind.items() if occurred[kind][row]}
                for key, by_kind in sums.items()
            },
            "overhead_ms": round(places[row][2] * _OVERHEAD_MS_PER_SPAN, 4),
            "dropped_steps": 0,
            "spans": places[row],
        }


def _memory(job, stage):
    """Weights, and activations for the microbatches in flight, which an early stage has more of."""
    share = job.layer_split[stage.index] * job.stages / job.layer_count if job.layer_split else 1
    in_flight = min(job.stages - stage.index, job.microbatches) / job.stages
    resting, peak = 20 * GIB * share, (20 + 24 * in_flight) * GIB * share
    reserved = 1.05 * peak
    if stage.costs.short_of_memory:
        peak, reserved = 0.96 * TOTAL_BYTES, 0.99 * TOTAL_BYTES
    return {
        "allocated_bytes": int(resting),
        "reserved_bytes": int(reserved),
        "peak_allocated_bytes": int(peak),
        "peak_reserved_bytes": int(reserved),
    }


def _header(job, rank):
    stage, dp_rank, tp_rank = job.place_of(rank)
    arguments = _arguments(job)
    return {
        "type": "run",
        "format": job.format,
        "launch": job.launch,
        "agreed": True,
        "start_s": job.start_s + job.clock_error_s(rank),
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
        "global_batch_size": job.microbatches * MICRO_BATCH_SIZE * job.dp,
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
    if job.layer_split:
        arguments["decoder_first_pipeline_num_layers"] = job.layer_split[0]
        arguments["decoder_last_pipeline_num_layers"] = job.layer_split[-1]
    return {**arguments, **job.arguments}


def _heartbeat(job, time_s):
    return {
        "time_s": round(time_s, 3),
        "state": job.state,
        "step": job.first_step + job.steps - 1,
        "open_spans": [],
        "in_flight": [],
        "quiet_s": 0.0,
        "stack": None,
        "dropped_steps": 0,
    }
