"""What the findings say, on simulated jobs and on the public traces."""

import itertools
import json

import numpy as np
import pytest

from mindspeed_perf.analysis.simulation.engine import EventGraph, Unreplayable
from mindspeed_perf.analysis.sources.rank_log import SPAN_DTYPE
from mindspeed_perf.schema.files import SPANS_SUFFIX, STEPS_SUFFIX
from mindspeed_perf.schema.spans import LAUNCH_ONLY, SpanKind
from tests.support.launch import ROOT, TINY_MODEL_FLAGS, run_python
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import (
    DataWait,
    GcPause,
    Job,
    MemoryPressure,
    SequenceImbalance,
    SlowLink,
    SlowRank,
    StageImbalance,
    step_times_ms,
    true_cost,
    write_run,
)

TRACES = ROOT.parent / "shared" / "traces"
JOB = Job(stages=4, dp=2, steps=16)
LLM = {"versions": {"mindspeed_llm": "2.3.0"}}
HEAVY_END = JOB.but(layers=24, fault=StageImbalance(factor=1.5))


@pytest.fixture
def report_on(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def report(job, edit=lambda folder: None):
        report.folder = next(folders)
        write_run(report.folder, job)
        edit(report.folder)
        return report_json(report.folder)

    return report


def causes(report):
    return [finding["cause"] for finding in report["findings"]]


def edit_spans(change):
    def edit(folder):
        for path in folder.rglob("*" + SPANS_SUFFIX):
            spans = np.fromfile(path, SPAN_DTYPE)
            change(int(path.parent.name[5:]), spans)
            spans.tofile(path)

    return edit


def edit_lines(change):
    def edit(folder):
        for path in folder.rglob("*" + STEPS_SUFFIX):
            lines = [json.loads(line) for line in path.read_text().splitlines()]
            for line in lines:
                change(int(path.parent.name[5:]), line)
            path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    return edit


def test_a_graph_takes_the_longest_path_and_refuses_a_circle():
    graph = EventGraph(4, np.array([1, 2, 3, 3]), np.array([0, 0, 1, 2]))
    delays = np.array([[1.0, 1], [5, 1], [2, 7], [1, 1]])
    assert graph.run(delays)[3].tolist() == [7, 9]
    assert graph.delays(graph.run(delays)).tolist() == delays.tolist()
    with pytest.raises(Unreplayable, match="CYCLE"):
        EventGraph(2, np.array([0, 1]), np.array([1, 0]))


@pytest.mark.parametrize(
    "name, cause, place, published",
    [("ST", "stage_imbalance", {"stage": 3}, 1.179), ("AR", "slow_rank", {"ranks": [0]}, 1.973)],
)
def test_the_public_traces_give_their_known_answers(name, cause, place, published):
    if not TRACES.is_dir():
        pytest.skip("the public traces are not beside this checkout")
    report = report_json(TRACES / f"trace-{name}.parquet")
    assert causes(report) == [cause, "bubble"] and place.items() <= report["findings"][0].items()
    assert report["slowdown"] == pytest.approx(published, rel=0.02) and report["replay_error"] < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [{"stages": 1}, {}, {"chunks": 2}, {"chunks": 2, "overlap_p2p": True}], ids=str
)
@pytest.mark.parametrize(
    "fault", [SlowRank(1, 1.6), DataWait((1,), 30), GcPause(), SequenceImbalance()], ids=str
)
def test_the_estimated_gain_is_the_true_cost(report_on, shape, fault):
    job = JOB.but(fault=fault, clock_skew_s=2, ranks_per_host=2, **shape)
    first = report_on(job)["findings"][0]
    assert first["cause"] == fault.cause and first["gain_fraction"] == pytest.approx(true_cost(job), abs=0.04)


def test_findings_lead_the_report_by_gain_with_the_bubble_last(report_on):
    report = report_on(JOB.but(microbatches=4, data_ms=6, fault=SlowRank(3, 1.9, from_step=9)))
    assert causes(report) == ["slow_rank", "data_wait", "bubble"]
    assert report["findings"][2]["gain_fraction"] > report["findings"][1]["gain_fraction"]
    text = report_text(report_on.folder)
    assert text.index("1. Slow compute: rank 3") < text.index("Step time")
    assert "rank 3 (node-000, cuda:3)" in text and "began in step 9" in text


def test_a_job_without_stragglers_has_no_slowdown(report_on):
    report = report_on(JOB.but(noise=0, data_ms=0, loss_ms=0))
    assert report["slowdown"] == pytest.approx(1, abs=0.002) and causes(report) == ["bubble"]


def test_a_slow_last_stage_rank_hidden_by_the_loss_all_reduce_is_no_imbalance(report_on):
    report = report_on(JOB.but(loss_all_reduce=True, fault=SlowRank(7, 2)))
    assert causes(report) == ["slow_rank", "bubble"] and report["findings"][0]["ranks"] == [7]


def test_coupled_ranks_are_one_suspect_unless_one_is_slow_alone(report_on):
    job = JOB.but(tp=2, ranks_per_host=1, fault=SlowRank(5, 1.6), arguments={"num_experts": 8})

    def update_takes(slow_ms):
        def change(rank, spans):
            spans["device_ms"][spans["kind"] == SpanKind.OTHER] = slow_ms if rank == 5 else 2

        return edit_spans(change)

    group = report_on(job, update_takes(2))["findings"][0]
    assert (group["ranks"], group["figures"]["hosts"]) == ([4, 5], ["node-004", "node-005"])
    assert "routing" in group["advice"]
    assert report_on(job, update_takes(3))["findings"][0]["ranks"] == [5]


def test_with_one_replica_a_middle_stage_or_a_change_still_tells_a_slow_rank(report_on):
    for fault in (SlowRank(1, 1.5), SlowRank(3, 1.5, from_step=10)):
        report = report_on(JOB.but(dp=1, fault=fault))
        assert causes(report) == ["slow_rank", "bubble"] and report["findings"][0]["ranks"] == [fault.rank]


def test_a_loader_that_a_busy_device_hides_is_no_data_wait(report_on):
    def slow_on_the_host_only(rank, line):
        if line["type"] == "step":
            line["host_ms"]["data"] = 300

    assert causes(report_on(JOB, edit_lines(slow_on_the_host_only))) == ["bubble"]


@pytest.mark.slow
def test_a_slow_link_is_named_but_never_from_a_launch(report_on):
    job = JOB.but(chunks=2, overlap_p2p=True)
    assert report_on(job.but(fault=SlowLink(2, 60)))["findings"][0]["ranks"] == [2, 4]

    def long_launches(rank, spans):
        spans["device_ms"][(spans["flags"] & LAUNCH_ONLY > 0) & (rank in (2, 4))] += 30

    assert "slow_link" not in causes(report_on(job, edit_spans(long_launches)))


@pytest.mark.slow
def test_memory_pressure_names_its_stage_and_a_job_at_95_percent_is_well_tuned(report_on):
    first = report_on(JOB.but(fault=MemoryPressure(stage=2)))["findings"][0]
    assert (first["cause"], first["stage"]) == ("memory_pressure", 2) and "retried" in first["evidence"]
    for share, expected in ((0.95, ["bubble"]), (0.99, ["memory_pressure", "bubble"])):
        job = JOB.but(device={"total_bytes": 1000})
        fill = edit_lines(
            lambda rank, line, share=share: line.get("memory", {}).update(peak_allocated_bytes=share * 1000)
        )
        assert causes(report_on(job, fill)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack, flags", [({}, "--decoder-first-pipeline-num-layers"), (LLM, "--num-layer-list")]
)
def test_the_advised_gain_is_estimated_for_that_split(report_on, stack, flags):
    job = HEAVY_END.but(**stack)
    first = report_on(job)["findings"][0]
    after_ms = step_times_ms(job.but(layer_split=tuple(first["figures"]["advised_layers"]))).sum()
    assert first["flags"][0] == flags and " ".join(first["flags"]) in first["advice"]
    assert 0.05 < first["gain_fraction"] == pytest.approx(1 - after_ms / step_times_ms(job).sum(), abs=0.02)


@pytest.mark.slow
def test_a_flag_that_must_go_is_given_as_data(report_on):
    job = HEAVY_END.but(chunks=2, layers=48, arguments={"num_layers_per_virtual_pipeline_stage": 6})
    first = report_on(job)["findings"][0]
    assert first["remove_flags"] == ["--num-layers-per-virtual-pipeline-stage"]
    assert report_on(HEAVY_END)["findings"][0]["remove_flags"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "flag", "removed"),
    [
        ({"chunks": 2, **LLM}, "--noop-layers", None),
        ({"arguments": {"noop_layers": "0,23"}, **LLM}, "--num-layer-list", ["--noop-layers"]),
    ],
    ids=["interleaved", "with empty layers"],
)
def test_mindspeed_llm_gets_the_split_flag_that_goes_with_its_launch(report_on, changes, flag, removed):
    first = report_on(HEAVY_END.but(**changes))["findings"][0]
    assert first["cause"] == "stage_imbalance" and flag in first["flags"] and first["remove_flags"] == removed


def test_no_split_flag_is_printed_where_the_stack_has_none(report_on):
    first = report_on(HEAVY_END.but(versions={"megatron": "0.8.0"}))["findings"][0]
    assert (first["cause"], first["flags"]) == ("stage_imbalance", None)
    assert first["gain_fraction"] == first["figures"]["even_gain_fraction"] > 0.05


@pytest.mark.slow
def test_old_checkpoints_need_converting(report_on):
    first = report_on(HEAVY_END.but(arguments={"ckpt_format": "torch"}))["findings"][0]
    assert first["flags"] and "Convert the checkpoint" in first["advice"]
    first = report_on(HEAVY_END.but(arguments={"ckpt_format": "torch_dist"}))["findings"][0]
    assert "onvert" not in first["advice"]


def test_layers_do_not_move_to_a_stage_without_room(report_on):
    def fill_stage_0(rank, line):
        if rank < 2 and "memory" in line:
            line["memory"].update(peak_allocated_bytes=70 * 2**30, peak_reserved_bytes=73 * 2**30)

    job = HEAVY_END.but(**LLM)
    first = report_on(job, edit_lines(fill_stage_0))["findings"][0]
    assert first["figures"]["advised_layers"][0] <= 6 and first["gain_fraction"] > 0.03


def test_an_unknown_schedule_gives_findings_without_a_gain(report_on):
    def rename(rank, line):
        if line["type"] == "run":
            line["schedule"] = "dualpipev"

    report = report_on(JOB.but(fault=SlowRank(3, 1.6)), edit_lines(rename))
    assert [(finding["ranks"], finding["gain_fraction"]) for finding in report["findings"]] == [([3], None)]
    assert report["slowdown"] is None and "does not know the schedule dualpipev" in report["notes"][0]


def test_time_that_no_span_explains_makes_the_estimates_unreliable(report_on):
    def many_short_gaps_now_and_then(rank, spans):
        spans["device_ms"][np.isin(spans["kind"], (2, 3)) & (spans["step"] % 3 == 0)] -= 8

    report = report_on(JOB.but(fault=SlowRank(3, 1.6)), edit_spans(many_short_gaps_now_and_then))
    assert report["replay_error"] > 0.05 and not report["estimates_reliable"]
    assert "to gain (unreliable)" in report_text(report_on.folder)


@pytest.mark.slow
def test_every_printed_flag_passes_megatrons_own_checks(report_on):
    launches = []
    for stages, chunks, per_chunk, factor in itertools.product((2, 3, 4), (1, 2), (3, 4), (1, 1.8)):
        layers = stages * chunks * per_chunk
        job = Job(stages=stages, chunks=chunks, layers=layers, microbatches=2 * stages, steps=8)
        job = job.but(overlap_p2p=chunks > 1, fault=StageImbalance(factor=factor))
        for finding in report_on(job)["findings"]:
            replaced = finding["remove_flags"] or chunks == 1
            flags = f"--num-layers {layers} --pipeline-model-parallel-size {stages}"
            flags += f" --global-batch-size {4 * stages}"
            flags += "" if replaced else f" --num-layers-per-virtual-pipeline-stage {per_chunk}"
            launches += [(stages, flags.split() + finding["flags"])] if finding["flags"] else []
    kinds = {flag for _, flags in launches for flag in flags}
    assert {"--decoder-last-pipeline-num-layers", "--pipeline-model-parallel-layout"} <= kinds
    code = f"""
        import contextlib, io, os, sys
        from mindspeed_perf import cpu_mode
        cpu_mode.enable()
        from megatron.training import arguments
        for stages, flags in {launches!r}:
            os.environ["WORLD_SIZE"], sys.argv = str(stages), ["job", *{TINY_MODEL_FLAGS!r}, *flags]
            print(flags)
            with contextlib.redirect_stdout(io.StringIO()):
                args = arguments.validate_args(arguments.parse_args())
                arguments.core_transformer_config_from_args(args)
            count = args.global_batch_size // args.micro_batch_size
            assert not args.virtual_pipeline_model_parallel_size or count % stages == 0
        """
    run_python(code, megatron="0.17.1", warm=True).check()


def test_a_slow_rank_gets_its_gain_where_an_overlapped_sync_ends_before_it_arrives(report_on):
    job = Job(stages=1, dp=2, steps=10, fault=SlowRank(rank=1, factor=3))

    def end_early(rank, spans):
        if rank == 0:
            for length in ("host_ms", "device_ms"):
                spans[length][spans["kind"] == SpanKind.GRAD_SYNC] -= job.grad_sync_ms + 2

    (finding,) = report_on(job, edit_spans(end_early))["findings"]
    assert (finding["cause"], finding["ranks"]) == ("slow_rank", [1])
    assert finding["gain_fraction"] == pytest.approx(true_cost(job), abs=0.05)


def test_interleaving_is_not_advised_where_its_activations_would_not_fit(tmp_path):
    def advised_chunks(job):
        write_run(tmp_path / str(job.fault), job)
        findings = report_json(tmp_path / str(job.fault))["findings"]
        return next(one for one in findings if one["cause"] == "bubble")["figures"]["chunks"]

    roomy = Job(stages=4, steps=8)
    assert advised_chunks(roomy) > 1 and advised_chunks(roomy.but(fault=MemoryPressure())) == 1
