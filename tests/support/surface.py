"""Lists what programs can rely on, one fact a line. It uses nothing but that public surface.

After a release: python -m tests.support.surface > tests/samples/released-surface.txt
"""

import contextlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import mindspeed_perf
from mindspeed_perf import cpu_mode, microbatches
from mindspeed_perf.cli import main
from tests.support import synthetic_job as jobs

SAMPLE = Path(__file__).resolve().parents[1] / "samples" / "format-1"
FAULTY_JOBS = [
    jobs.Job(stages=4, dp=2, fault=fault)
    for fault in (
        *(jobs.SlowRank(rank=3), jobs.StageImbalance(), jobs.SequenceImbalance(), jobs.DataWait()),
        *(jobs.GcPause(), jobs.SlowLink(factor=40), jobs.MemoryPressure()),
    )
] + [jobs.Job(state="failed")]


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([str(word) for word in words])
    return output.getvalue()


def parameters(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
        yield f"python {name} {where} {parameter.name}{default}"


def members(name, thing):
    for member, value in inspect.getmembers(thing):
        if member[0] == "_" and member not in ("__enter__", "__iter__"):
            continue
        is_function = inspect.isfunction(value) or inspect.ismethod(value)
        yield from parameters(f"{name}.{member}", value) if is_function else [f"python {name}.{member}"]


def python_api():
    for module in (mindspeed_perf, microbatches):
        for name in module.__all__:
            thing = getattr(module, name)
            yield from parameters(f"{module.__name__}.{name}", thing)
            yield from members(name, thing) if inspect.isclass(thing) else ()
    yield from parameters("cpu_mode.enable", cpu_mode.enable)
    yield from members("get_timers()", type(mindspeed_perf.get_timers()))
    collector = mindspeed_perf.MetricsCollector("model", 1)
    yield from members("MetricsCollector()", collector)
    yield f"csv {collector.output_filename} {','.join(collector.fieldnames)}"
    yield from keys("status()", mindspeed_perf.status())


def command_line():
    for command in re.findall(r"^    (\w+) ", printed("--help"), re.MULTILINE):
        yield f"command {command}"
        usage = printed(command, "--help")
        for flag in re.findall(r"(?:^  |, )(--?[a-z][a-z-]*)", usage, re.MULTILINE):
            yield f"command {command} {flag}"


def keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"json {path}.{key}"
            yield from keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            label = item.get("cause", "") if isinstance(item, dict) else ""
            yield from keys(f"{path}[{label}]", item)


def json_outputs():
    doctor = json.loads(printed("doctor", "--json"))
    yield from (f"setting {name}={entry['value']}" for name, entry in doctor["settings"].items())
    yield from keys("doctor", {**doctor, "megatron": None, "problems": None, "settings": None})
    yield from keys("report", json.loads(printed("report", SAMPLE, "--json")))
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(len(FAULTY_JOBS))]
        for folder, job in zip(folders, FAULTY_JOBS):
            jobs.write_run(folder, job)
            yield from keys("report", json.loads(printed("report", folder, "--json")))
        yield from keys("compare", json.loads(printed("compare", folders[0], SAMPLE, "--json")))
        yield from keys("compare", json.loads(printed("compare", *folders[:2], "--json")))


if __name__ == "__main__":
    print(*sorted({*python_api(), *command_line(), *json_outputs()}), sep="\n")
