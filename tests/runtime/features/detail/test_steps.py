"""Which steps are detail steps, and what they time of a model's layers."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mindspeed_perf as perf
from mindspeed_perf.runtime import session
from mindspeed_perf.schema.details import DetailKind
from mindspeed_perf.schema.errors import SettingError
from mindspeed_perf.schema.spans import SAMPLED, SpanKind
from tests.support.details import RecordedDetails
from tests.support.runs import lines


def detail_steps(folder):
    return [line["step"] for line in lines(folder) if line.get("detail_step")]


def hooks_on(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def timed_parts(details, kind):
    return [(row["name"], row["layer"], row["device_ms"]) for row in details.where(kind=kind, microbatch=0)]


@pytest.mark.parametrize(("every", "expected"), [(5, [10, 11, 15]), (0, [])])
def test_the_iteration_decides_and_so_does_the_third_step_of_a_launch(start, folder, every, expected):
    trainer = start(every, microbatches=1, curr_iteration=8)
    trainer.run(8)
    trainer.finish()
    assert detail_steps(folder) == expected


def test_a_restart_in_the_process_gets_an_early_detail_step_again(start):
    trainer = start(101, microbatches=1)
    trainer.run(4)
    session.current().signals.set_up_began.emit()
    trainer.run(3)
    assert perf.status()["detail"]["counters"]["steps"] == 2


def test_other_steps_have_no_hooks_and_make_no_more_device_calls(start, sim):
    trainer, hooks, records = start(101), [], []
    trainer.after_passes = lambda: hooks.append(hooks_on(trainer.model))
    for _ in range(5):
        before = sim.calls["event_record"]
        trainer.run(1)
        records.append(sim.calls["event_record"] - before)
    assert [count > 0 for count in hooks] == [False, False, True, False, False]
    assert hooks_on(trainer.model) == 0 and records[1] == records[3] == records[4] < records[2]


def test_each_part_is_timed_forward_and_backward(start, folder):
    trainer = start()
    trainer.run(1)
    trainer.finish()
    details = RecordedDetails(folder, 1)
    forward = [("attention", 1, 1), ("mlp", 1, 3), ("attention", 2, 1), ("mlp", 2, 3)]
    assert timed_parts(details, DetailKind.LAYER_FORWARD) == forward
    backward = [(name, layer, 2 * ms) for name, layer, ms in reversed(forward)]
    assert timed_parts(details, DetailKind.LAYER_BACKWARD) == backward
    assert {row["parameters"] for row in details.where(kind=DetailKind.LAYER_FORWARD)} == {20}
    assert "not_measured" not in details.line


def test_recomputation_is_taken_out_of_the_backward(start, folder):
    trainer = start(layers=1)
    mlp = trainer.layers[0].mlp
    trainer.layers[0].call_mlp = lambda hidden: checkpoint(mlp, hidden, use_reentrant=True)
    trainer.run(1)
    trainer.finish()
    details = RecordedDetails(folder, 1)
    assert timed_parts(details, DetailKind.LAYER_RECOMPUTE) == [("mlp", 1, 3)]
    backward = timed_parts(details, DetailKind.LAYER_BACKWARD)
    assert backward == [("mlp", 1, 0), ("mlp", 1, 6), ("attention", 1, 2)]


def test_the_jobs_own_hook_on_a_checkpoints_output_still_fires(start):
    def checkpointed(hidden):
        output = checkpoint(lambda hidden: layer(hidden_states=hidden)[0], hidden, use_reentrant=True)
        output.register_hook(lambda gradient: fired.append(True))
        return output

    trainer, fired = start(layers=1), []
    layer, forward = trainer.layers[0], trainer.layers[0].forward
    # As Megatron's `make_viewless_tensor` does, also where no graph is built.
    layer.forward = lambda hidden_states: (forward(hidden_states)[0].requires_grad_(), None)
    trainer.model.forward = checkpointed
    trainer.run(1)
    assert len(fired) == trainer.microbatches


def test_a_part_keeps_the_bytes_that_outlive_the_forward(start, sim, folder):
    trainer, kept, temporary = start(layers=1), [], []
    trainer.layers[0].self_attention.inside = lambda: (
        kept.append(sim.allocate(4096)),
        temporary.append(sim.allocate(8192)),
    )
    trainer.layers[0].mlp.inside = lambda: (temporary.clear(), kept.append(sim.allocate(1024)))
    trainer.run(1)
    trainer.finish()
    forwards = RecordedDetails(folder, 1).where(kind=DetailKind.LAYER_FORWARD)
    assert sum(row["bytes"] for row in forwards[:2]) == 4096 + 1024
    assert min(row["bytes"] for row in forwards[:2]) >= 0 and {row["bytes"] for row in forwards[2:]} == {-1}


@pytest.mark.parametrize(("layers", "sampled"), [(2, [5, 15, 25, 35]), (16, [10, 30])])
def test_a_long_step_samples_a_few_microbatches(start, folder, layers, sampled):
    trainer = start(layers=layers, microbatches=40)
    trainer.run(1)
    trainer.finish()
    details = RecordedDetails(folder, 1)
    assert sorted({row["microbatch"] for row in details.rows}) == sampled
    flagged = details.spans[details.spans["flags"] & SAMPLED > 0]
    passes = [(kind, microbatch) for microbatch in sampled for kind in (SpanKind.FORWARD, SpanKind.BACKWARD)]
    assert flagged[["kind", "microbatch"]].tolist() == passes


def test_few_events_go_to_the_ordinary_spans_first(start, folder, capsys):
    trainer = start(layers=8, settings={"MINDSPEED_PERF_EVENTS": 64})
    trainer.run(1)
    trainer.finish()
    (line,) = lines(folder)
    assert line["not_measured"] == {"layers": "too_many"} and line["device_ms"]["forward"] == 4 * 8 * 4
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [{"cuda_graph_impl": "local"}, {"enable_cuda_graph": True}])
def test_it_stands_aside_under_cuda_graphs(start, folder, arguments):
    trainer, hooks = start(**arguments), []
    trainer.in_forward = lambda: hooks.append(hooks_on(trainer.model))
    trainer.run(2)
    status = perf.status()["detail"]
    trainer.finish()
    assert (status["state"], status["reason"]) == ("skipped", f"CUDA graphs are on ({next(iter(arguments))})")
    assert set(hooks) == {0} and detail_steps(folder) == []


@pytest.mark.parametrize(
    ("arguments", "hidden"),
    [
        ({"tp_comm_overlap": True}, {"tp"}),
        ({"use_ascend_mc2": True}, {"tp"}),
        ({"tp_2d": True}, {"tp"}),
        ({"context_parallel_algo": "adaptive_cp_algo"}, {"cp"}),
        ({"moe_token_dispatcher_type": "flex"}, {"ep"}),
        ({"moe_fb_overlap": True}, {"tp", "cp", "ep", "layers", "experts"}),
    ],
)
def test_what_an_argument_hides_is_not_measured(start, folder, arguments, hidden):
    trainer = start(**arguments)
    trainer.run(1)
    trainer.finish()
    (line,) = lines(folder)
    assert line["not_measured"] == dict.fromkeys(hidden, *arguments)
    assert ("details" in line) == ("layers" not in hidden)


def test_layers_whose_pieces_are_called_directly_are_not_measured(start, folder):
    trainer = start()
    trainer.layers[1].call_mlp = trainer.layers[1].mlp.forward
    trainer.run(1)
    trainer.finish()
    assert lines(folder)[0]["not_measured"] == {"layers": "bypassed"}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.nn.Module, "compile"), reason="this torch cannot compile a module")
def test_a_compiled_layer_is_not_measured_and_not_compiled_again(start, folder):
    trainer, graphs = start(101), []
    mlp = trainer.layers[0].mlp = torch.nn.Linear(4, 4)
    trainer.layers[0].call_mlp = mlp.__call__
    mlp.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    trainer.run(2)
    compiled = len(graphs)
    trainer.run(2)
    trainer.finish()
    assert lines(folder)[2]["not_measured"] == {"layers": "bypassed"} and len(graphs) == compiled


def test_the_jobs_own_error_passes_and_takes_the_hooks_out(start, sim, folder):
    def fail():
        calls.update(sim.calls)
        raise KeyError("the job's")

    trainer, calls = start(), {}
    trainer.layers[1].mlp.inside = fail
    with pytest.raises(KeyError, match="the job's"):
        trainer.run(1)
    assert hooks_on(trainer.model) == 0 and sim.calls["event_record"] == calls["event_record"]
    trainer.layers[1].mlp.inside = lambda: None
    trainer.run(1)
    assert perf.status()["detail"]["state"] == "applied"


def test_a_bad_setting_stops_the_job(patch):
    with pytest.raises(SettingError, match="MINDSPEED_PERF_DETAIL_EVERY='-1'"):
        patch(MINDSPEED_PERF_DETAIL_EVERY=-1)
