import re
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.analysis.verdict import State, Verdict
from mindspeed_perf.cli.watch_outputs import open_outputs
from mindspeed_perf.report.prometheus.metrics import HELP, PREFIX, metrics_of
from mindspeed_perf.schema.errors import UserError
from tests.support.example_run import MODEL
from tests.support.launch import ROOT
from tests.support.prometheus import dashboard_queries, fetch, promtool, scraping, wait_until
from tests.support.run_edits import edit_lines
from tests.support.synthetic_job import MemoryLeak, SlowRank, When, write_run
from tests.support.watched import RUNNING, beat, look, output_options

SLOW = SlowRank(1, 1.5)
ODD_NAME = 'a"b\\c\nd\udcff节点'
KNOWN_DEVICE = RUNNING.but(
    device={"name": "NVIDIA H100 80GB HBM3", "uuid": "GPU-1"},
    arguments={"train_iters": 1000},
)


def write_with_model(job, **beats):
    write_run("run", job)
    edit_lines(Path("run"), "run", lambda line: line.update(model=MODEL))
    beat("run", job, **beats)


def exported(*snapshots, run="run"):
    with open_outputs(output_options("--prometheus-file", "run.prom"), [run], print) as (output,):
        for snapshot in snapshots:
            output.update(snapshot)
    return Path("run.prom").read_text(encoding="utf-8")


def values(text, name, *labels):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    own = [sample for sample in samples if sample.name == PREFIX + name]
    by_labels = {tuple(sample.labels.get(label) for label in labels): sample.value for sample in own}
    assert len(by_labels) == len(own)
    return by_labels


def names(text):
    return set(re.findall(rf"^{PREFIX}(\w+)", text, re.MULTILINE))


def test_the_figures_are_in_seconds_bytes_and_ratios():
    snapshot = look(fault=SLOW)
    text = exported(snapshot)
    assert values(text, "last_step_duration_seconds")[()] == pytest.approx(0.195, rel=0.1)
    assert values(text, "last_step_timestamp_seconds")[()] == pytest.approx(RUNNING.start_s + 6, abs=1)
    assert values(text, "finding_gain_ratio", "cause", "ranks") == {
        ("slow_rank", "1"): pytest.approx(0.3, abs=0.03)
    }
    assert sum(values(text, "time_ratio", "part").values()) == pytest.approx(1)
    assert [key for key, value in values(text, "verdict", "verdict").items() if value] == [("degraded",)]
    assert values(text, "memory_capacity_bytes") == {(): 80 * 2**30}
    assert ("3", "node-001", "1") in values(text, "rank_info", "rank", "host", "device")
    assert values(text, "suspect_info", "rank") == {("1",): 1}


def test_what_is_unmeasured_or_over_is_absent():
    assert names(exported(look(fault=SLOW), look())).isdisjoint(
        {"mfu_ratio", "finding_info", "finding_gain_ratio", "suspect_info", "memory_time_left_seconds"}
    )
    assert "finding_info" not in names(exported(look(fault=SlowRank(1, 1.5, when=When(10, 18)))))
    unreadable = Snapshot(Verdict(State.INCONCLUSIVE), Phase.UNREADABLE, history=look().history)
    assert names(exported(look(), unreadable)) == {"refresh_timestamp_seconds", "verdict", "phase"}


def test_findings_of_one_cause_do_not_collide():
    snapshot = look(fault=SLOW)
    (first,) = snapshot.diagnosis.findings
    others = [replace(first, places=snapshot.run.ranks[2:], gain_fraction=gain) for gain in (0.1, None, 0.2)]
    text = exported(replace(snapshot, diagnosis=replace(snapshot.diagnosis, findings=[first, *others])))
    assert values(text, "finding_gain_ratio", "ranks") == {("1",): first.gain_fraction, ("2-3",): 0.2}


def test_two_watches_share_no_series():
    one, other = (
        {line.rpartition(" ")[0] for line in exported(look(), run=run).splitlines() if line[0] != "#"}
        for run in ("a/run", "b/run")
    )
    assert one and one.isdisjoint(other)


def test_only_the_info_series_grows_with_the_ranks():
    snapshot = look(fault=SLOW)
    log, (finding,) = snapshot.run.launches[-1].first, snapshot.diagnosis.findings
    places = [replace(log.place, rank=rank) for rank in range(10_000)]
    logs = {place.rank: SimpleNamespace(place=place, header=log.header) for place in places}
    large = replace(
        snapshot,
        run=SimpleNamespace(launches=[SimpleNamespace(logs=logs)]),
        diagnosis=replace(snapshot.diagnosis, findings=[replace(finding, places=places[::2])]),
    )
    samples = {metric.name: metric.samples for metric in metrics_of(large, "run")}
    assert len(samples.pop(PREFIX + "rank_info")) == 10_000
    assert sum(map(len, samples.values())) < 60
    assert len(samples[PREFIX + "finding_info"][0].labels["ranks"]) < 100


@pytest.mark.slow
def test_promtool_accepts_every_metric_whatever_the_names():
    job = KNOWN_DEVICE.but(steps=80, fault=(SLOW, MemoryLeak()), host_names={0: ODD_NAME})
    write_with_model(job)
    text = exported(Watcher(["run"]).refresh(), run=ODD_NAME)
    assert names(text) == set(HELP)
    assert ("0", 'a"b\\c\nd\\udcff节点') in values(text, "rank_info", "rank", "host")
    promtool("check", "metrics", given=text)


def test_every_metric_has_a_row_in_the_manual():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in HELP if f"`{name}`" not in page] == []


def test_a_file_that_fails_later_is_reported_once_and_written_again():
    Path("folder").mkdir()
    told = []
    with open_outputs(output_options("--prometheus-file", "folder/a.prom"), ["run"], told.append) as (
        output,
    ):
        output.update(look())
        Path("folder").rename("moved")
        output.update(look())
        output.update(look())
        Path("folder").mkdir()
        output.update(look())
    assert len(told) == 1 and "cannot write folder/a.prom" in told[0]
    assert [path.name for path in Path("folder").iterdir()] == ["a.prom"]


def test_a_missing_folder_or_a_taken_port_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, error in (
            (["--prometheus-file", "nowhere/a.prom"], "its folder does not exist"),
            (["--listen", taken.getsockname()[1]], "cannot listen on 127.0.0.1:.*in use"),
        ):
            with pytest.raises(UserError, match=error):
                open_outputs(output_options(*words), ["run"], print).__enter__()


@pytest.mark.parametrize(
    ("text", "host"),
    [("9109", "127.0.0.1"), (":9109", "127.0.0.1"), ("n1:9109", "n1"), ("[::1]:9109", "::1")],
)
def test_the_server_is_on_loopback_unless_a_host_is_given(text, host):
    assert output_options("--listen", text).listen == (host, 9109)


@pytest.mark.parametrize("text", ["", "host", "70000", "::1:80", "http://host:80"])
def test_a_bad_address_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        output_options("--listen", text)
    assert "is not a port or an address" in capsys.readouterr().err


@pytest.mark.slow
def test_prometheus_follows_a_growing_run_and_answers_the_whole_dashboard(tmp_path):
    told, watcher = [], Watcher(["run"])
    with open_outputs(output_options("--listen", 0), ["run"], told.append) as (output,):
        url, target = re.search(r"http://(127.0.0.1:\d+)/metrics", told[0]).group(0, 1)

        def grow(steps, **beats):
            job = KNOWN_DEVICE.but(steps=steps, fault=SlowRank(1, 1.5, when=When(1, 30)))
            write_with_model(job, **beats)
            output.update(watcher.refresh())
            wait_until(lambda: answer(f"{PREFIX}last_step == {steps}"))

        output.update(watcher.refresh())
        assert values(fetch(url), "phase", "phase")[("waiting",)] == 1
        with scraping(target, tmp_path) as answer:
            grow(30)
            assert [query for query in dashboard_queries(str(Path.cwd() / "run")) if not answer(query)] == []
            grow(50)
            assert not answer(PREFIX + "finding_gain_ratio")
            grow(51, stalled=2)
            wait_until(lambda: answer('ALERTS{alertname="MindspeedPerfDown"}'))
