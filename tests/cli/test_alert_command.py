import json
import shlex
from pathlib import Path

import psutil
import pytest

from mindspeed_perf.cli import alert_command
from mindspeed_perf.cli.alert_command import AlertCommand, command_words
from mindspeed_perf.cli.watch_outputs import open_outputs
from mindspeed_perf.schema.errors import UserError
from tests.support.launch import ROOT
from tests.support.prometheus import wait_until
from tests.support.watched import look, output_options


def handled(script, *events):
    """What the watch tells its user."""
    told = []
    command = AlertCommand(["sh", "-c", script], told.append)
    for event in events:
        command.send({"event": event})
    command.close(60)
    return told


def received(path="alerts"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_command_gets_json_and_no_shell():
    told, odd = [], "$HOME; `touch x` *"
    options = output_options("--on-alert", f"tee {shlex.quote(odd)} > out", once=True)
    with open_outputs(options, ["run"], told.append) as (output,):
        output.update(look(stalled=1))
    assert {path.name for path in Path().iterdir()} == {odd, ">", "out"}
    assert "no shell" in told[0] and "the suspect is rank 1" in told[1]
    (alert,) = received(odd)
    assert (alert["event"], alert["verdict"], alert["run"]) == ("worsened", "down", str(Path.cwd() / "run"))
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [key for key in alert if f"`{key}`" not in page] == []


def test_a_failure_is_told_and_later_alerts_follow_in_order():
    told = handled("tee -a alerts | grep -qv first || { echo no route >&2; exit 7; }", "first", "b", "c")
    assert [alert["event"] for alert in received()] == ["first", "b", "c"]
    assert told == ["The --on-alert command for 'first' exited with status 7: no route"]


def test_a_command_that_hangs_is_ended_with_its_children(monkeypatch):
    monkeypatch.setattr(alert_command, "TIME_LIMIT_S", 0.5)
    told = handled("if grep -q first; then sleep 60 & echo $! >pid; wait; else touch next; fi", "first", "b")
    assert told == ["The --on-alert command for 'first' was ended after 0.5 s."]
    assert Path("next").exists()
    wait_until(lambda: is_gone(int(Path("pid").read_text())), 10)


def test_a_busy_command_holds_up_neither_the_watch_nor_its_end():
    told = []
    command = AlertCommand(["sh", "-c", "echo $$ >draft; mv draft pid; exec sleep 60"], told.append)
    command.send({"event": "first"})
    wait_until(Path("pid").exists)
    for _ in range(21):
        command.send({"event": "later"})
    command.close(0)
    assert len(told) == 2 and "dropped" in told[0] and "ended before" in told[1]
    wait_until(lambda: is_gone(int(Path("pid").read_text())), 10)


def test_a_command_that_vanished_is_told():
    told = []
    command = AlertCommand(["./gone"], told.append)
    command.send({"event": "worsened"})
    command.close(60)
    assert "could not start" in told[0]


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (" ", "is empty"),
        ("sh 'a", "No closing quotation"),
        ("./no", "not found"),
        ("./a", "not an executable"),
    ],
)
def test_a_bad_command_stops_the_start(command, error):
    Path("a").touch()
    with pytest.raises(UserError, match=error):
        command_words(command)


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "5m"])
def test_a_bad_wait_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        output_options("--alert-after", text)
    assert "is not a number of seconds" in capsys.readouterr().err
