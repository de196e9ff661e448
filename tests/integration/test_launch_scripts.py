"""The launch scripts, run against a torchrun that only records how it was called."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed.run import parse_args

from tests.support.launch import JOBS, TINY_MODEL_FLAGS, megatron_path, run_python

SCRIPTS = Path(__file__).parents[2] / "scripts"
VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "ascend": "ASCEND_RT_VISIBLE_DEVICES"}
RECORDER = """\
import json, os, sys
print(json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ)}))
sys.exit(int(os.environ.get("TORCHRUN_STATUS", 0)))
"""

on_both = pytest.mark.parametrize("platform", VISIBLE_DEVICES)


@pytest.fixture
def tools(tmp_path):
    """The whole PATH, so that neither a real torchrun nor a real nvidia-smi can be reached."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bash", "cat", "dirname", "grep", "readlink"):
        (folder / name).symlink_to(shutil.which(name))
    (folder / "recorder.py").write_text(RECORDER)
    add_tool(folder, "torchrun", f'exec "{sys.executable}" -S "{folder}/recorder.py" "$@"')
    return folder


def add_tool(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def launch(tmp_path, tools):
    (tmp_path / "my train.py").touch()

    def run(platform, arguments=("my train.py",), **settings):
        defaults = {"PATH": str(tools), "ASCEND_HOME_PATH": str(tmp_path), VISIBLE_DEVICES[platform]: "0,1"}
        environment = {name: value for name, value in {**defaults, **settings}.items() if value is not None}
        command = [SCRIPTS / f"launch_{platform}.sh", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=30
        )

    return run


def torchrun_call(result):
    """What the real torchrun's parser makes of the recorded call."""
    assert result.returncode == 0, result.stderr
    record = json.loads(result.stdout)
    return SimpleNamespace(**vars(parse_args(record["arguments"])), environment=record["environment"])


@on_both
def test_one_node_uses_loopback_and_every_visible_device(launch, platform):
    call = torchrun_call(launch(platform))
    assert (call.nnodes, call.node_rank, call.nproc_per_node) == ("1", 0, "2")
    assert (call.master_addr, call.master_port) == ("127.0.0.1", 29500)
    assert (call.module, call.training_script) == (True, "mindspeed_perf")
    assert call.environment["ML_VERSION"] == "auto"


@on_both
def test_arguments_arrive_whole(launch, platform):
    arguments = ["my train.py", "--data-path", "a b", "", "*", "$HOME", "--help"]
    assert torchrun_call(launch(platform, arguments)).training_script_args == ["run", *arguments]


@on_both
def test_several_nodes_and_the_users_settings_are_honoured(launch, platform):
    nodes = {"NNODES": "4", "NODE_RANK": "3", "MASTER_ADDR": "127.0.0.2", "MASTER_PORT": "6001"}
    kept = {"ML_VERSION": "1.0.0", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    call = torchrun_call(launch(platform, NPROC_PER_NODE="8", **nodes, **kept))
    assert (call.nnodes, call.node_rank, call.nproc_per_node) == ("4", 3, "8")
    assert (call.master_addr, call.master_port) == ("127.0.0.2", 6001)
    assert kept.items() <= call.environment.items()


@on_both
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"NNODES": "two"}, "NNODES is 'two'"),
        ({"NNODES": "2", "NODE_RANK": "1"}, "set MASTER_ADDR"),
        ({"NNODES": "2", "MASTER_ADDR": "127.0.0.1"}, "set NODE_RANK"),
        ({"NODE_RANK": "1"}, "NODE_RANK is '1'; it must be a whole number from 0 to 0"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        ({"NPROC_PER_NODE": "0"}, "NPROC_PER_NODE is '0'"),
        (dict.fromkeys(VISIBLE_DEVICES.values(), ""), "found no device"),
        (dict.fromkeys(VISIBLE_DEVICES.values(), "-1"), "found no device"),
        ({"arguments": ["missing.py"]}, "'missing.py': no such file"),
        ({"arguments": []}, "usage:"),
    ],
)
def test_a_mistake_is_named_and_nothing_starts(launch, platform, settings, message):
    result = launch(platform, **settings)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@on_both
def test_help_lists_the_settings(launch, platform):
    result = launch(platform, ["--help"])
    assert result.returncode == 0
    assert "ML_VERSION" in result.stdout
    assert ("CANN_ENV" in result.stdout) == (platform == "ascend")


def test_the_exit_status_is_torchruns(launch):
    assert launch("cuda", TORCHRUN_STATUS="7").returncode == 7


def test_a_missing_torchrun_is_named(launch, tools):
    (tools / "torchrun").unlink()
    assert "torchrun is not on PATH" in launch("cuda").stderr


def test_gpus_are_counted_by_the_driver_when_all_are_visible(launch, tools):
    assert "found no device" in launch("cuda", CUDA_VISIBLE_DEVICES=None).stderr
    add_tool(tools, "nvidia-smi", "printf 'GPU %s: name\\n' 0 1 2")
    assert torchrun_call(launch("cuda", CUDA_VISIBLE_DEVICES=None)).nproc_per_node == "3"


def test_cann_is_loaded_outside_strict_mode(launch, tmp_path):
    set_env = tmp_path / "set env.sh"
    assert "set CANN_ENV" in launch("ascend", CANN_ENV=str(set_env)).stderr
    set_env.write_text("export CANN_LIBRARIES=/cann:$CANN_LIBRARIES\nfalse\n")
    assert torchrun_call(launch("ascend", CANN_ENV=str(set_env))).environment["CANN_LIBRARIES"] == "/cann:"


TP, CP = "--tensor-model-parallel-size", "--context-parallel-size"
NO_ASYNC = "--no-async-tensor-model-parallel-allreduce"
HOPPER, BLACKWELL = "9.0", "10.0"
# No wheel has the checks of these releases, so a line that tells each apart stands in for its file.
OLD_CHECKS = {
    "0.4": ("megatron/arguments.py", '"Using async gradient all reduce requires setting the environment "'),
    "0.11": ("megatron/training/arguments.py", '"Using async gradient all reduce requires setting the "'),
    "0.12": (
        "megatron/training/arguments.py",
        "context_parallel_size > 1 and get_device_arch_version()",
    ),
}


@pytest.fixture
def connections(launch, tools):
    """What the job finds in CUDA_DEVICE_MAX_CONNECTIONS."""

    def run(flags, capability=HOPPER, platform="cuda", **settings):
        add_tool(tools, "nvidia-smi", f"printf '%s\\n' {capability}" if capability else "exit 9")
        call = torchrun_call(launch(platform, ["my train.py", *flags.split()], **settings))
        return call.environment.get("CUDA_DEVICE_MAX_CONNECTIONS")

    return run


def write_old_megatron(folder, release):
    name, text = OLD_CHECKS[release]
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("flags", "capability", "expected"),
    [
        ("", HOPPER, None),
        (f"{TP}=2", HOPPER, "1"),
        (f"{TP} 16", HOPPER, "1"),
        (f"{TP} 2 {TP}=1", HOPPER, None),
        (f"{TP}=1 {TP} 2", HOPPER, "1"),
        (f"{TP} two", HOPPER, None),
        ("--expert-tensor-parallel-size 2 --expert-model-parallel-size 8", HOPPER, None),
        (f"{TP} 2 --use-custom-fsdp", HOPPER, None),
        (f"{TP} 2", "12.0 12.0", None),
        (f"{TP} 2", f"{BLACKWELL} {HOPPER}", "1"),
        (f"{TP} 2", None, "1"),
        ("--yaml-cfg=job.yaml", BLACKWELL, "1"),
    ],
)
def test_one_connection_is_set_only_where_it_is_required(connections, flags, capability, expected):
    assert connections(flags, capability) == expected


@pytest.mark.parametrize(
    ("release", "flags", "expected"),
    [
        ("0.4", "", "1"),
        ("0.11", "", "1"),
        ("0.11", f"{NO_ASYNC} {TP} 2", None),
        ("0.11", f"{NO_ASYNC} --sequence-parallel", None),
        ("0.11", f"{NO_ASYNC} {TP} 2 --sequence-parallel", "1"),
        ("0.12", "", None),
        ("0.12", f"{TP} 2", "1"),
        ("0.12", f"{CP} 2", None),
        ("0.12", f"{TP} 2 --use-torch-fsdp2", None),
    ],
)
def test_old_releases_require_it_on_blackwell_too(connections, tmp_path, release, flags, expected):
    write_old_megatron(tmp_path, release)
    assert connections(flags, BLACKWELL) == expected


def test_the_megatron_that_python_would_import_decides(connections, tools, tmp_path):
    old, new = tmp_path / "old checkout", megatron_path("0.17.1")
    write_old_megatron(old, "0.11")
    assert connections("", PYTHONPATH=f"/nowhere:{old}:{new}") == "1"
    assert connections("", PYTHONPATH=f"{new}:{old}") is None
    add_tool(tools, "python3", f'PYTHONPATH="{old}" exec "{sys.executable}" -S "$@"')  # As if installed.
    assert connections("") == "1"


@on_both
def test_the_users_number_of_connections_is_kept(connections, platform):
    assert connections(f"{TP} 2", platform=platform, CUDA_DEVICE_MAX_CONNECTIONS="32") == "32"
    assert connections("--use-torch-fsdp2", platform=platform, CUDA_DEVICE_MAX_CONNECTIONS="1") == "1"


def test_ascend_gets_one_connection_except_with_fsdp(connections):
    assert connections("", platform="ascend") == "1"
    assert connections("--use-torch-fsdp2", platform="ascend") is None


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.17.1", "0.21.0"])
def test_megatrons_own_check_requires_one_connection_exactly_where_it_is_set(connections, release):
    features = [
        "",
        "--use-torch-fsdp2 --untie-embeddings-and-output-weights",
        "--use-megatron-fsdp --ckpt-format fsdp_dtensor",
        "--num-experts 2 --disable-bias-linear --overlap-moe-expert-parallel-comm",
    ]
    jobs = [
        (f"{layout} {feature}", capability)
        for layout in ("", f"{TP} 2", f"{CP}=2")
        for feature in features
        for capability in (HOPPER, BLACKWELL)
    ]
    chosen = [connections(*job, PYTHONPATH=str(megatron_path(release))) for job in jobs]
    arguments = [json.dumps(jobs), *TINY_MODEL_FLAGS]
    output = run_python(JOBS / "connections_job.py", release, args=arguments, warm=True).check().output
    accepted = json.loads(output.splitlines()[-1])
    assert chosen == [None if None in values else "1" for values in accepted]
    assert all(value in values for value, values in zip(chosen, accepted))
    assert ["1"] in accepted and [None] in accepted
