"""Writes the simulated job whose report the README shows: python -m tests.support.example_run FOLDER."""

import sys
from pathlib import Path

from tests.support.run_edits import edit_lines
from tests.support.synthetic_job import Checkpoints, DataWait, Job, SlowRank, When, write_run

# Llama 3 8B.
MODEL = {
    **{"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "gated_linear_unit": True},
    **{"num_attention_heads": 32, "num_query_groups": 8, "kv_channels": 128},
    **{"seq_length": 4096, "padded_vocab_size": 128256},
}
FAULTS = SlowRank(5, 1.5, when=When(131)), DataWait((0,), 100, When(41, 70)), Checkpoints(1000, 100)
JOB = Job(
    stages=4, dp=2, layers=32, microbatches=16, forward_ms=56, steps=180, ranks_per_host=4, startup_s=20
)

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_run(folder, JOB.but(fault=FAULTS, host_rss_bytes=6 * 2**30))
    edit_lines(folder, "run", lambda line: line.update(model=MODEL))
