"""Core binding on the real kernel, topology from a made-up machine, and logging."""

import json
import logging
import os
import re

import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime.device import topology
from mindspeed_perf.runtime.features.cores import share_of
from tests.support.launch import run_python
from tests.support.simulated_device import SimulatedDevice

CORES = sorted(os.sched_getaffinity(0))
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.mark.parametrize("text", ["0-3_5_7-8", "0-3,5,7-8", " 0 - 3, 5 7-8\r\n", "8_7_5_0-3_2"])
def test_core_lists(text):
    assert perf.parse_core_list(text) == {0, 1, 2, 3, 5, 7, 8}


@pytest.mark.parametrize("part", ["3-1", "x", "1-", "-1", "1-2-3", "0-99999999999", "\u0663", "1.5"])
def test_a_bad_part_is_named(part):
    with pytest.raises(ValueError, match=re.escape(repr(part))):
        perf.parse_core_list(f"0_{part}_2")


@two_cores
@pytest.mark.slow
def test_binding_covers_every_thread_can_be_changed_and_works_after_a_fork():
    first, second = CORES[:2]
    run_python(
        f"""
        import os, threading, torch
        from mindspeed_perf import setup_cpu_affinity

        def masks():
            return {{frozenset(os.sched_getaffinity(int(t))) for t in os.listdir("/proc/self/task")}}

        threading.Thread(target=threading.Event().wait, daemon=True).start()
        before = masks()
        assert setup_cpu_affinity(" ALL ") == set() and masks() == before
        assert setup_cpu_affinity("{first}_8000") == {{{first}}} and masks() == {{frozenset([{first}])}}
        assert torch.get_num_threads() == 1
        if os.fork() == 0:
            moved = setup_cpu_affinity("{second}") == {{{second}}} and masks() == {{frozenset([{second}])}}
            os._exit(0 if moved else 1)
        assert os.wait()[1] == 0 and masks() == {{frozenset([{first}])}}
        assert setup_cpu_affinity("{first},{second}") == {{{first}, {second}}}
        assert torch.get_num_threads() == 2
        os.sched_setaffinity(0, [{first}])  # As a scheduler would.
        assert setup_cpu_affinity("{second}") == set()
        """
    ).check()


def test_binding_that_cannot_be_done_says_why(caplog, monkeypatch):
    assert perf.setup_cpu_affinity("8000-8001") == set() and "allowed only cores" in caplog.text
    monkeypatch.delattr(os, "sched_getaffinity")
    assert perf.setup_cpu_affinity("0") == set() and "no CPU affinity" in caplog.text


def patched_rank(setting, local_ranks=2, **env):
    return run_python(
        f"""
        import json, os, subprocess, sys
        os.sched_setaffinity(0, {CORES[:2]})
        import mindspeed_perf.patch
        bound, state = sorted(os.sched_getaffinity(0)), mindspeed_perf.status()["cores"]["state"]
        subprocess.run([sys.executable, "-c", "import mindspeed_perf.patch"], check=True)
        mindspeed_perf.undo()
        print(json.dumps([bound, state, sorted(os.sched_getaffinity(0)), "torch" in sys.modules]))
        """,
        env={"MINDSPEED_PERF_CORES": setting, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": local_ranks, **env},
    )


@two_cores
@pytest.mark.parametrize(
    "setting, env, places",
    [
        ("auto", {}, [1]),
        ("{0},{1}", {}, [1]),
        ("{1};{0}", {"CPU_AFFINITY_CONF": "0"}, [0]),
        ("", {}, [0, 1]),
        ("auto", {"CPU_AFFINITY_CONF": "2,npu0:0-1"}, [0, 1]),
    ],
)
def test_a_patched_rank_is_bound_at_import_and_released_by_undo(setting, env, places):
    output = patched_rank(setting.format(*CORES), **env).check().output
    state = "applied" if len(places) == 1 else "skipped"
    assert json.loads(output) == [[CORES[place] for place in places], state, CORES[:2], False]


def test_too_few_cores_warn_and_bad_lists_stop_the_job():
    assert "cannot share out" in patched_rank("auto", local_ranks=3).check().output
    for setting, cause in (("0;1", "2 lists for 3 local ranks"), ("3-1", "'3-1' in a core list is reversed")):
        run = patched_rank(setting, local_ranks=3)
        assert run.returncode == 1 and cause in run.output


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two NUMA nodes of four cores with two threads each; devices 0 and 1 lie on node 1."""

    def put(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    for node, cores in enumerate(["0-3,8-11", "4-7,12-15"]):
        put(f"devices/system/node/node{node}/cpulist", cores + "\n")
    for core in range(16):
        put(f"devices/system/cpu/cpu{core}/topology/thread_siblings_list", f"{core % 8},{core % 8 + 8}\n")
    for index, node in enumerate([1, 1, 0, -1]):
        put(f"bus/pci/devices/0000:c{index}:00.0/numa_node", f"{node}\n")
    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(tool, script):
        put(f"bin/{tool}", "#!/bin/sh\n" + script)
        (tmp_path / "bin" / tool).chmod(0o755)

    return install


NVIDIA_SMI = 'for i in 0 1 2 3; do echo "$i, GPU-abc$i-ff, 00000000:C$i:00.0"; done'
NPU_SMI = """case "$*" in
  *-m) echo "NPU ID  Chip ID  Chip Logic ID  Chip Name"
       for i in 0 1 2 3; do echo "  $i  0  $i  Ascend 910B3"; echo "  $i  1  -  Mcu"; done ;;
  *topo) echo "NPU0  X  HCCS  4-7,12-15"; echo "NPU1  HCCS  X  4-7,12-15"; echo "NPU2  HCCS  HCCS" ;;
  *) echo "  PCIe Bus Info   : 0000:C$5:00.0" ;;
esac"""
NEAR = [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 12, 13}, {6, 7, 14, 15}]
EVEN = [{0, 1, 2, 8, 9}, {3, 4, 10, 11, 12}, {5, 6, 7, 13, 14, 15}]


@pytest.mark.parametrize(
    "tool, script, variable, visible, expected",
    [
        ("nvidia-smi", NVIDIA_SMI, "CUDA_VISIBLE_DEVICES", "2,0,1", NEAR),
        ("nvidia-smi", NVIDIA_SMI, "CUDA_VISIBLE_DEVICES", "GPU-abc2,GPU-abc0,GPU-abc1", NEAR),
        ("npu-smi", NPU_SMI, "ASCEND_RT_VISIBLE_DEVICES", "2,0,1", NEAR),
        ("nvidia-smi", NVIDIA_SMI, "CUDA_VISIBLE_DEVICES", "3,0,1", EVEN),
        ("npu-smi", "exit 1", "ASCEND_RT_VISIBLE_DEVICES", "0,1,2", EVEN),
    ],
)
def test_auto_gives_disjoint_cores_near_each_device(
    machine, monkeypatch, tool, script, variable, visible, expected
):
    machine(tool, script)
    monkeypatch.setenv(variable, visible)
    assert [share_of(rank, 3, "auto", set(range(16))) for rank in range(3)] == expected


@pytest.fixture
def root_logger():
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    yield root
    root.handlers[:] = handlers
    root.setLevel(level)


def test_logging_twice_doubles_nothing_and_keeps_other_handlers(root_logger, capsys, caplog, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    perf.setup_logging(logging.DEBUG, "old")
    perf.setup_logging(model_name="100%s{x}")
    logging.getLogger("job").info("loss %d", 5)
    logging.getLogger("job").debug("hidden")
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith(f"[PID {os.getpid()}] [rank 3] [100%s{{x}}] INFO loss 5") and caplog.messages == [
        "loss 5"
    ]


def test_system_info(make_sim, caplog):
    caplog.set_level(logging.INFO)
    sim = make_sim(count=2, total_gib=64)
    info = perf.log_system_info()
    assert set(info) == {"os", "python", "torch", "cuda", "cann", "devices"}
    assert [entry["total_gib"] for entry in info["devices"]] == [64, 64] and sim.contexts == {0}
    assert f"{sim.kind}:1" in caplog.text and info["torch"] in caplog.text


def test_system_info_reads_the_cann_version(tmp_path, monkeypatch):
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux" / "ascend_toolkit_install.info").write_text(
        "package_name=x\nversion=8.2.RC1\n"
    )
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with SimulatedDevice("npu").installed():
        assert perf.log_system_info()["cann"] == "8.2.RC1"
