"""How a pass's time depends on the micro-batch size, if the job has been launched with two."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array

_SIZE = "micro_batch_size"
# With another value of one of these, a sample's passes take another time.
_OF_THE_PASSES = (
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules", "seq_length"),
    *("num_layers", "hidden_size", "bf16", "fp16", "fp8", "use_flash_attn", "transformer_impl"),
    *("sequence_parallel", "tp_comm_overlap", "moe_token_dispatcher_type", "moe_grouped_gemm"),
    *("cuda_graph_impl", "virtual_pipeline_model_parallel_size"),
)


def fixed_share(job: RecordedJob) -> float | None:
    """Of a pass at the current size, the share that does not depend on it. None without a second size."""
    run, size, rows = job.run, job.configuration.micro_batch_size, job.run.rows()

    def microbatch_ms(chosen: Array) -> float:
        passes_ms = run.table["forward_ms"][chosen] + run.table["backward_ms"][chosen]
        return float(np.nanmean(median(passes_ms / np.maximum(run.table["microbatches"][chosen], 1), axis=0)))

    for earlier in reversed(run.configurations(rows)):
        arguments = run.latest_launch(earlier).first.header.arguments
        other_size = arguments.get(_SIZE)
        is_alike = all(arguments.get(name) == job.options.arguments.get(name) for name in _OF_THE_PASSES)
        if is_alike and isinstance(other_size, int) and other_size != size:
            share = 1 - (microbatch_ms(earlier) / microbatch_ms(job.rows) - 1) / (other_size / size - 1)
            # Far outside, something else has changed too.
            return float(np.clip(share, 0, 1)) if -0.2 < share < 1.2 else None
    return None
