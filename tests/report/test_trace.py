"""`mindspeed-perf trace`, judged by Perfetto's own processor."""

import gzip
import json
import re
import shutil
from collections import defaultdict

import numpy as np
import pytest

from mindspeed_perf.cli import main
from mindspeed_perf.schema.spans import SpanKind
from tests.support.run_edits import edit_lines, edit_spans, rename_everything, stored_spans
from tests.support.synthetic_job import Job, write_run
from tests.support.trace_processor import query

SKEWED = Job(stages=4, dp=2, microbatches=4, steps=8, ranks_per_host=1, clock_skew_s=5, drift_ppm=5000)
ERRORS = "select name, value from stats where value > 0 and severity != 'info'"
SLICES = "select count(*) from slice"
ARROWS = """
    select tail.ts, head.ts, extract_arg(tail.arg_set_id, 'args.peers'), head.pid - 1,
           extract_arg(tail.arg_set_id, 'args.step') = extract_arg(head.arg_set_id, 'args.step')
    from flow join thread_slice tail on tail.id = slice_out join thread_slice head on head.id = slice_in
"""
TRANSFERS = """
    select pid - 1, ts, ts + dur, extract_arg(arg_set_id, 'args.peers') as peers,
           category, extract_arg(arg_set_id, 'args.marks')
    from thread_slice where thread_name like 'Device%' and peers is not null order by ts
"""
WITH_THREADS = "include perfetto module slices.with_context;"


def trace(folder, *options, name="trace.json"):
    path = folder.parent / name
    assert main(["trace", str(folder), "-o", str(path), *options]) == 0
    return path


def events(path, phase="X"):
    return [event for event in json.loads(path.read_bytes())["traceEvents"] if event["ph"] == phase]


def steps_in(path):
    return sorted({event["args"]["step"] for event in events(path)})


def optimizer_starts_ms(path):
    starts = {}
    for event in events(path):
        if event["cat"] == "optimizer":
            starts[event["args"]["step"], event["pid"]] = event["ts"] / 1e3
    return starts


def slices_on_both_clocks(folder):
    spans = stored_spans(folder)
    return len(spans) + int(np.isfinite(spans["device_ms"]).sum())


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize("job", [SKEWED, SKEWED.but(chunks=2, overlap_p2p=True)], ids=["1f1b", "overlapped"])
def test_perfetto_keeps_every_span_and_no_message_arrives_before_it_is_sent(run, job):
    write_run(run, job)
    path = trace(run, "--steps", ":", name="trace.json.gz")
    errors, slices, arrows, transfers = query(path, ERRORS, SLICES, WITH_THREADS + ARROWS, TRANSFERS)
    assert errors == []
    assert slices == [(slices_on_both_clocks(run),)]
    assert len(arrows) == 2 * (job.stages * job.chunks - 1) * job.microbatches * job.dp * job.steps
    for tail_ns, head_ns, peers, receiver, same_step in arrows:
        assert tail_ns < head_ns and same_step and f"to rank {receiver}" in peers

    # Paired here by their order on each link, without the product's own matching.
    sent_ns, received_ns = defaultdict(list), defaultdict(list)
    for rank, start_ns, end_ns, peers, kind, marks in transfers:
        for verb, back, peer in re.findall(r"(sends|receives)( back)? \w+ rank (\d+)", peers):
            if verb == "sends" and kind == "p2p":
                sent_ns[rank, int(peer), back].append(start_ns)
            elif verb == "receives" and marks != "launch only":
                received_ns[int(peer), rank, back].append(end_ns)
    flights_ns = np.concatenate([np.subtract(received_ns[link], sent_ns[link]) for link in sent_ns])
    assert len(flights_ns) == len(arrows) and flights_ns.min() >= 0


@pytest.mark.slow
def test_perfetto_keeps_spans_that_overlap_within_and_across_steps(run):
    write_run(run, SKEWED)
    random = np.random.default_rng(0)

    def stretch(spans):
        spans["kind"][spans["kind"] == SpanKind.BACKWARD] = SpanKind.USER
        for clock in ("host_ms", "device_ms"):
            spans[clock] *= np.where(
                spans["kind"] == SpanKind.USER, random.choice([0, 1.001, 1.5, 12], len(spans)), 1
            )

    edit_spans(run, stretch)
    name = '"\\</script>\N{SNOWMAN}'
    rename_everything(run, name + "\0\udcff")
    errors, slices, names, tracks = query(
        trace(run, "--steps", ":"),
        *(ERRORS, SLICES, "select distinct name from slice", "select distinct name from thread"),
    )
    assert errors == []
    assert slices == [(slices_on_both_clocks(run),)]
    assert names == [(name + r"\x00\udcff",)]
    assert {("Device",), ("Host",), ("Device (overlap 1)",), ("Host (overlap 1)",)} <= set(tracks)


@pytest.mark.parametrize("gap", [False, True], ids=["whole", "first rank lacks a step"])
def test_skewed_and_drifting_hosts_give_the_times_of_one_clock(run, tmp_path, gap):
    write_run(tmp_path / "true", SKEWED.but(ranks_per_host=8))
    truth = optimizer_starts_ms(trace(tmp_path / "true", "--steps", ":"))
    write_run(run, SKEWED.but(drift_ppm=500))
    if gap:
        edit_lines(run, "step", lambda line: line["step"] != 5, rank=0)
    found = optimizer_starts_ms(trace(run, "--steps", ":"))
    assert len(found) == len(truth) - gap
    assert max(abs(found[key] - truth[key]) for key in found) < 2


def test_a_restart_on_a_host_whose_clock_is_behind_still_comes_later(run):
    job = Job(steps=6, microbatches=2)
    write_run(run, job)
    write_run(run, job.but(launch="second", first_step=3, steps=2, start_s=job.start_s + 0.1))
    starts_ms = optimizer_starts_ms(trace(run, "--steps", ":"))
    assert [step for step, pid in sorted(starts_ms, key=starts_ms.get) if pid == 1] == [1, 2, 5, 6, 3, 4]


def test_the_default_is_the_last_steps_and_a_window_includes_warm_up(run):
    write_run(run, Job(steps=12, microbatches=2))
    assert steps_in(trace(run)) == [10, 11, 12]
    assert steps_in(trace(run, "--steps", ":5")) == [1, 2, 3, 4, 5]
    assert gzip.decompress(trace(run, name="trace.json.gz").read_bytes()) == trace(run).read_bytes()


def test_slices_carry_their_microbatch_chunk_peers_and_marks(run):
    write_run(run, Job(stages=2, chunks=2, microbatches=4, steps=2, overlap_p2p=True))
    first_rank = [event for event in events(trace(run)) if event["pid"] == 1]
    forwards = {(e["args"]["microbatch"], e["args"]["chunk"]) for e in first_rank if e["cat"] == "forward"}
    assert forwards == {(microbatch, chunk) for microbatch in range(4) for chunk in range(2)}
    transfers = {(e["args"].get("peers"), e["args"].get("marks")) for e in first_rank if e["cat"] == "p2p"}
    assert ("sends to rank 1", "launch only") in transfers


def test_on_cpu_each_span_is_one_slice(run):
    write_run(run, Job(steps=3, device={"kind": "cpu"}))
    assert len(events(trace(run))) == len(stored_spans(run))


def test_a_partial_run_says_what_is_missing(run, capsys):
    write_run(run, Job(stages=4, steps=6, steps_with_spans=2))
    shutil.rmtree(run / "rank-00002")
    path = trace(run, "--steps", "1:6")
    assert steps_in(path) == [5, 6]
    assert {event["pid"] for event in events(path)} == {1, 2, 4}
    said = capsys.readouterr().err
    assert "No records from rank 2" in said and "lack of span detail: 4" in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", "1:2"], "no span detail"),
        (["--steps", "50:"], "the run has steps 1 to 6"),
        (["-o", "absent/trace.json"], "cannot write absent/trace.json: No such file or directory"),
        (["-o", "run"], "cannot write run: Is a directory"),
    ],
)
def test_an_error_is_one_line_and_leaves_the_earlier_file(run, tmp_path, capsys, options, cause):
    write_run(run, Job(steps=6, steps_with_spans=2))
    (tmp_path / "trace.json").write_text("earlier")
    assert main(["trace", "run", "-o", "trace.json", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (tmp_path / "trace.json").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "trace.json"]


def test_a_run_without_steps_is_refused(run, capsys):
    write_run(run, Job(steps=1))
    edit_lines(run, "step", lambda line: False)
    assert main(["trace", "run", "-o", "trace.json"]) == 2
    assert "no step has finished yet" in capsys.readouterr().err


@pytest.mark.slow
def test_a_detail_steps_layers_and_collectives_nest_in_its_passes(run, capsys):
    write_run(run, SKEWED.but(stages=2, ep=2, tp=2, detail_every=101))
    nesting = """
        select distinct pass.category, part.name, child.name, extract_arg(child.arg_set_id, 'args.tokens') > 0
        from slice pass join slice part on part.parent_id = pass.id
        join slice child on child.parent_id = part.id
        where part.name = 'moe' and pass.category = 'forward' order by 3
    """
    strays = "select count(*) from slice where category like 'layer%' and depth != 2"
    errors, nested, stray = query(trace(run, "--steps", "3:3"), ERRORS, nesting, strays)
    assert not errors and [list(row) for row in stray] == [[0]]
    assert [row[2:] for row in map(tuple, nested)] == [
        ("ep all_to_all", None),
        ("experts", 1),
        ("tp all_reduce", None),
    ]
    trace(run)
    assert "--steps 3:3" in "".join(capsys.readouterr())
