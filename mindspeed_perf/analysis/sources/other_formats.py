"""Files that people give in place of a trace, known by their first bytes. None is parsed or unpickled."""

from __future__ import annotations

import re

from mindspeed_perf.stacks import training_log

_RECORD = "run the job with `import mindspeed_perf.patch`, and name the run directory that it announces"
_JSON = r"(\xef\xbb\xbf)?\s*[\[{]"
_PICKLE = r"\x80[\x02-\x05]"
#: The first pattern that matches at the file's start says what it is, and what to do instead.
_FORMATS = {
    rf"({_JSON}|{_PICKLE}).*(pg_config|collective_seq_id|profiling_name)": (
        f"a Flight Recorder dump; read it with PyTorch's `torchfrtrace`, or {_RECORD}"
    ),
    rf'{_JSON}.*"(traceEvents|deviceProperties|ph)"\s*:': (
        f"a profiler trace (torch.profiler, torch_npu or Perfetto); open it in Perfetto, or {_RECORD}"
    ),
    r"NVIDIA Tegra Profiler Report": f"an Nsight Systems profiler trace; open it with `nsys`, or {_RECORD}",
    r"SQLite format 3": (
        f"an SQLite database, such as a profiler trace from nsys or torch_npu; open it there, or {_RECORD}"
    ),
    _PICKLE: f"a Python pickle, which is never opened because it can run code; {_RECORD}",
    r"PK\x03\x04": "a spreadsheet or zip archive; unpack it, or save it as CSV",
    r"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    r"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    r"\xfd7zXZ": "compressed with xz; unpack it first",
    r"BZh": "compressed with bzip2; unpack it first",
    r"version https://git-lfs": "a Git LFS pointer; fetch the trace with `git lfs pull`",
    # A trace may quote the log in its title lines.
    rf"(?!.*(?i:optype)).*({training_log.SIGNATURE})": (
        f"a Megatron log, which lacks each rank's times; {_RECORD}"
    ),
}


def other_format(start: bytes) -> str | None:
    for pattern, description in _FORMATS.items():
        if re.match(pattern.encode(), start, re.DOTALL):
            return description
    return None
