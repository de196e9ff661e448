"""From the simulated allocator to the report's advice, and the host's limit."""

import os

import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime.host_memory import limit_bytes
from tests.support.runs import lines, report_json, report_text
from tests.support.simulated_device import GIB


def test_a_leak_is_named_before_and_after_the_device_is_full(sim, start, folder):
    trainer, held = start(sim, microbatches=1), [sim.allocate(20 * GIB)]
    trainer.in_forward = lambda: held.append(sim.allocate(GIB))
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.run(70)
    perf.undo()
    before, after = (report_json(folder, *window)["findings"] for window in (["--steps", ":50"], []))
    for (leak,), died in ((before, None), (after, 61)):
        figures = leak["figures"]
        assert (leak["cause"], figures["bytes_per_step"]) == ("memory_leak", GIB)
        assert (figures["full_step"], figures["out_of_memory_step"]) == (died or 60, died)
    assert "recompute more" not in " ".join(report_text(folder).split())


@pytest.mark.parametrize(("steps", "is_set"), [(0, False), (12, False), (0, True)])
def test_fragmentation_gets_the_setting_of_that_device(sim, start, folder, tmp_path, steps, is_set):
    variable, held = f"PYTORCH_{sim.kind.upper()}_ALLOC_CONF", []

    def fragment():
        for _ in range(19):
            sim.allocate(4 * GIB).free()
            held.append(sim.allocate(GIB))
            held.append(sim.allocate(3 * GIB))
        del held[1::2]
        sim.allocate(6 * GIB)

    trainer = start(sim, {variable: "expandable_segments:True"} if is_set else {})
    trainer.run(steps)
    trainer.in_forward = fragment
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.run(1)
    perf.undo()
    (found,) = report_json(folder)["findings"]
    keys = ("shortage", "allocated_bytes", "reserved_bytes", "requested_bytes")
    assert [found["figures"][key] for key in keys] == ["fragmented", 19 * GIB, 76 * GIB, 6 * GIB]
    assert (found["cause"], found["first_step"]) == ("memory_pressure", steps + 1)
    assert (f"Set {variable}=expandable_segments:True." in found["advice"]) != is_set
    assert "Fragmented memory" in report_text(folder, "--html", tmp_path / "page.html")
    assert "Fragmented memory" in (tmp_path / "page.html").read_text()
    assert lines(folder, "run")[-1]["host_memory_bytes"] == limit_bytes()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/task", {"job/task/memory.max": "max", "job/memory.max": "5000"}, 5000),
        ("5:cpu:/x\n4:memory:/not/mounted", {"memory/memory.limit_in_bytes": "7000"}, 7000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
    ids=["a parent's limit", "version 1 in a container", "no limit"],
)
def test_the_hosts_limit_is_the_least_that_applies(tmp_path, membership, files, expected):
    assert limit_bytes(tmp_path) is None
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert limit_bytes(tmp_path) == (expected or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
