"""Our calls to torch_npu, and the simulated NPU, against the Python source of real wheels."""

import ast
import functools
import inspect
from pathlib import Path

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.recording.captures import Captures
from mindspeed_perf.runtime.recording.device_position import DevicePosition
from mindspeed_perf.stacks.hook_targets import CAPTURE_BEGIN, CAPTURE_END
from tests.support import internals
from tests.support.in_process import Trainer
from tests.support.simulated_device import GIB, SimulatedDevice
from tests.support.simulated_device.real_npu import RealNpu
from tests.support.simulated_device.spy import Spy, Uses
from tests.support.simulated_device.streams import Stream

pytestmark = pytest.mark.slow

# The first and last for torch 2.1, two of the 6.0 line that differ in what they lack, and the newest.
OLD, NEWEST = "2.1.0.post10", "2.14.0"
RELEASES = ["2.1.0", "2.1.0.post6", OLD, "2.1.0.post17", NEWEST]
STREAM_NUMBERS = {"Stream.device_index"}
PROPERTIES = {"properties.name", "properties.total_memory"}
# Read with a default, since only newer releases have it.
OPTIONAL = {"properties.uuid"}

release = functools.lru_cache(maxsize=None)(RealNpu)


@pytest.fixture(params=RELEASES)
def real(request):
    return release(request.param)


def simulated_calls(**options):
    """Each function of the simulated `torch.npu` by its dotted name, as a caller sees it."""
    with SimulatedDevice("npu", **options).installed():
        owners = {"": torch.npu, "mstx.": torch.npu.mstx}
        owners.update({"Event.": torch.npu.Event(), "Stream.": torch.npu.Stream()})
        return {
            prefix + name: getattr(owner, name)
            for prefix, owner in owners.items()
            for name in dir(owner)
            if callable(getattr(owner, name)) and (name[0] != "_" or name == "_is_in_bad_fork")
        }


def lacking(real):
    return {name for name in [*simulated_calls(), "mstx"] if real.find(name) is None}


@pytest.fixture
def uses(real, megatron, patch, monkeypatch):
    """What every feature asks of a simulated NPU that has only what the release has."""
    uses = Uses()
    with SimulatedDevice("npu", without=lacking(real)).installed() as sim:
        torch.npu = Spy(torch.npu, uses)
        device.forget()
        sim.use_device()
        patch(MINDSPEED_PERF_MARKERS=1, MINDSPEED_PERF_GC=2)
        trainer = Trainer(sim, megatron, monkeypatch, level=2)
        live = sim.allocate(70 * GIB)
        sim.allocate(9 * GIB).free()  # Little is left outside the cache, which calls for cleaning.
        trainer.run(4)
        assert DevicePosition(Captures()).read(internals.recorder()._unread_steps())  # As in a stall.
        assert trainer.timers("forward-compute").elapsed() == pytest.approx(4 * 4 * 0.01, rel=0.05)
        with perf.TimerContext.timer(use_cuda_sync=True), perf.TimerContext.cuda_timer():
            sim.launch(5)
        perf.log_system_info()
        perf.monitor_gpu_memory()
        live.free()
        assert perf.clean_memory("npu") >= 70 * GIB
        uses.status = perf.status()
        perf.undo()
    return uses


def test_every_feature_works_with_what_the_release_has(real, uses):
    states = {name: uses.status[name]["state"] for name in ("timers", "memory", "recording", "gc")}
    assert set(states.values()) == {"applied"}, uses.status
    assert (uses.status["markers"]["state"] == "applied") == bool(real.find("mstx.range_start"))
    assert ("cleanings" in uses.status["memory"]["counters"]) == bool(real.find("mem_get_info"))


def test_the_release_accepts_every_call_that_we_make(real, uses):
    assert {"Event", "Event.record", "current_stream", "empty_cache"} <= {name for name, _, _ in uses.calls}
    for name, positional, keywords in sorted(uses.calls):
        assert real.find(name), f"torch_npu {real.version} has no {name}"
        real.signature(name).bind(*[None] * positional, **dict.fromkeys(keywords))


def test_what_we_read_from_the_results_is_there(real, uses):
    called = {name for name, _, _ in uses.calls}
    # Anything new here needs a check below. Hashing or printing a stream would show too: both drain.
    assert uses.names - called - lacking(real) - {"mstx"} - OPTIONAL == STREAM_NUMBERS | PROPERTIES

    (stream,) = real.returns("current_stream")
    assert ast.unparse(stream.func) == "torch_npu.npu.Stream"
    assert {f"Stream.{keyword.arg}" for keyword in stream.keywords} >= STREAM_NUMBERS
    for name in STREAM_NUMBERS:
        # Stored by the native class: no Python property fetches the handle, which would drain.
        assert real.find(name) is None
        assert name.lower() in ast.unparse(real.find("set_stream"))

    assert "_npu_getDeviceProperties" in ast.unparse(real.returns("get_device_properties")[0])
    assert all(real.has_native_string(name.partition(".")[2]) for name in PROPERTIES)
    assert real.has_native_string("_NPUDeviceProperties")
    if "mem_get_info" in called:
        (pair,) = real.returns("mem_get_info")
        assert [part.attr for part in pair.elts] == ["free_memory", "total_memory"]
    if "get_allocator_backend" in called:
        assert ast.unparse(real.find("get_allocator_backend").returns) == "str"
    if "mstx.range_start" in called:
        assert ast.unparse(real.find("mstx.range_start").returns) == "int"

    # memory_stats joins the nested keys with dots, and the rest of that module reads them so.
    assert "memory_stats_as_nested_dict" in ast.unparse(real.find("memory_stats"))
    assert len(uses.keys) >= 5
    assert [key for key in uses.keys if f'"{key}"' not in real.source("memory")] == []


def test_the_native_calls_that_a_span_makes_are_those_under_the_public_ones(real):
    stream = ast.unparse(real.find("current_stream"))
    assert "streamdata = torch_npu._C._npu_getCurrentStream(" in stream
    assert "stream_id=streamdata[0], device_index=streamdata[1]" in stream  # Numbers, so hashing is safe.
    assert [ast.unparse(one) for one in real.returns("current_device")] == ["torch_npu._C._npu_getDevice()"]
    assert [ast.unparse(base) for base in real.find("Event").bases] == ["torch_npu._C._NPUEventBase"]
    assert "enable_timing=enable_timing" in ast.unparse(real.find("Event.__new__"))
    for method in ("record", "query", "elapsed_time"):
        assert f"super(Event, self).{method}(" in ast.unparse(real.find(f"Event.{method}").body[-1])


def names_asked_of_an_api(path):
    """From `api.name`, `getattr(api, "name")` and `hasattr(api, "name")`, however `api` is reached."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[0], ast.unparse(node.args[1]).strip("'")
        else:
            continue
        if ast.unparse(owner).rpartition(".")[2] in ("api", "_api", "npu") and ast.unparse(owner) != "npu":
            yield name


@pytest.mark.parametrize("real", [NEWEST], indirect=True)
def test_these_checks_reach_every_call_in_the_package(real, uses):
    package = Path(perf.__file__).parent
    paths = [path for path in package.rglob("*.py") if not {"cpu_mode", "cuda.py"} & set(path.parts)]
    in_source = {name for path in paths for name in names_asked_of_an_api(path)}
    assert "current_stream" in in_source
    assert in_source - {name for name, _, _ in uses.calls} <= {"mstx"}


def test_the_newest_release_has_what_we_read_only_if_it_is_there():
    assert all(release(NEWEST).has_native_string(name.partition(".")[2]) for name in OPTIONAL)


@pytest.mark.parametrize("version", ["2.1.0.post17", NEWEST])
def test_a_release_that_captures_has_the_methods_that_we_hook(version):
    classes = [
        node for node in ast.parse(release(version).source("graphs")).body if isinstance(node, ast.ClassDef)
    ]
    methods = {f"{one.name}.{getattr(member, 'name', '')}" for one in classes for member in one.body}
    hooked = {one.path for one in (*CAPTURE_BEGIN, *CAPTURE_END) if one.module == "torch_npu.npu.graphs"}
    assert len(hooked) == 2 and hooked <= methods


def test_the_simulated_npu_has_nothing_that_the_newest_release_lacks():
    assert lacking(release(NEWEST)) == set()


def test_the_old_simulated_npu_lacks_what_the_6_0_line_lacks():
    assert set(simulated_calls()) - set(simulated_calls(old=True)) == lacking(release(OLD))


def test_the_release_accepts_whatever_the_simulated_npu_accepts(real):
    for name, function in simulated_calls().items():
        if real.find(name) is None:
            continue
        parameters = inspect.signature(function).parameters.values()
        ours = [one for one in parameters if one.kind != one.VAR_KEYWORD]
        signature = real.signature(name)
        signature.bind(*[None for one in ours if one.default is one.empty])
        theirs = list(signature.parameters.values())
        assert len(ours) <= len(theirs), name
        for our, their in zip(ours, theirs):
            assert our.kind == our.POSITIONAL_ONLY or our.name == their.name, name
            assert our.default is our.empty or repr(our.default) == their.default, name


def test_streams_drain_where_the_simulated_one_does(real):
    for method in ("__hash__", "__repr__"):
        assert method in vars(Stream) and "self.npu_stream" in ast.unparse(real.find(f"Stream.{method}"))


def test_neither_event_takes_cudas_external_option(real):
    with pytest.raises(TypeError):
        real.signature("Event").bind(external=True)
    with SimulatedDevice("npu").installed(), pytest.raises(TypeError):
        torch.npu.Event(external=True)
