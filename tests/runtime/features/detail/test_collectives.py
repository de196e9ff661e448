"""Collectives through real torch and gloo. The group has one member, and we are told that it has two."""

import gc
import threading
import weakref

import pytest
import torch
import torch.distributed as dist

import mindspeed_perf as perf
from mindspeed_perf.runtime import guard
from mindspeed_perf.runtime.recording import process_groups
from mindspeed_perf.schema.details import DetailKind, Group
from mindspeed_perf.schema.spans import LAUNCH_ONLY, SAMPLED
from tests.support.details import RecordedDetails
from tests.support.in_process import one_rank

CALL, WAIT = DetailKind.COLLECTIVE, DetailKind.COLLECTIVE_WAIT


@pytest.fixture
def groups(sim, megatron, monkeypatch):
    with one_rank():
        tp, dp = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
        monkeypatch.setattr(megatron.parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", tp)
        monkeypatch.setattr(megatron.parallel_state, "_DATA_PARALLEL_GROUP", dp)
        monkeypatch.setattr(process_groups, "members_by_group", lambda: {tp: (0, 1), dp: (0, 2)})
        yield tp, dp
        perf.undo()


def collectives(folder):
    details = RecordedDetails(folder, 1)
    keys = ("kind", "name", "sequence", "bytes", "flags")
    return [tuple(row[key] for key in keys) for row in details.rows if row["group"]], details


def test_blocking_asynchronous_and_coalesced_calls_are_told_apart(groups, start, folder):
    def communicate():
        dist.all_reduce(torch.ones(4), group=tp)
        dist.all_gather([torch.ones(8)], torch.ones(8), group=tp, async_op=True).wait()
        with dist._coalescing_manager(tp, async_ops=True) as manager:
            dist.all_reduce(torch.ones(2), group=tp)
            dist.all_reduce(torch.ones(3), group=tp)
        manager.wait()
        dist.all_reduce(torch.ones(4))

    (tp, _), trainer = groups, start(microbatches=1)
    before = dict(vars(dist.ProcessGroup)), dict(vars(dist.Work))
    trainer.layers[1].mlp.inside = communicate
    trainer.run(1)
    assert (dict(vars(dist.ProcessGroup)), dict(vars(dist.Work))) == before
    trainer.finish()
    found, details = collectives(folder)
    assert found == [
        (CALL, "all_reduce", 0, 16, SAMPLED),
        (CALL, "all_gather", 1, 32, SAMPLED | LAUNCH_ONLY),
        (WAIT, "all_gather", 1, 32, SAMPLED),
        (CALL, "all_reduce", 2, 20, SAMPLED | LAUNCH_ONLY),
        (WAIT, "all_reduce", 2, 20, SAMPLED),
    ]
    parents = [details.rows[row["parent"]] for row in details.where(group=Group("tp", 0, 2))]
    assert {(parent["name"], parent["layer"]) for parent in parents} == {("mlp", 2)}
    assert "not_measured" not in details.line


def test_overlapped_data_parallel_calls_are_all_kept_and_the_others_sampled(groups, start, folder):
    def communicate():
        dist.all_reduce(torch.ones(1), group=tp)
        dist.all_reduce(torch.ones(1), group=dp)
        pending.append(dist.all_reduce(torch.ones(1), group=dp, async_op=True))

    (tp, dp), trainer, pending = groups, start(microbatches=8), []
    trainer.in_forward, trainer.after_passes = communicate, lambda: [work.wait() for work in pending]
    trainer.run(1)
    trainer.finish()
    _, details = collectives(folder)
    samples = [(row["group"].name, row["microbatch"]) for row in details.where(kind=CALL, flags=SAMPLED)]
    assert samples == [(name, microbatch) for microbatch in (1, 3, 5, 7) for name in ("tp", "dp")]
    assert [row["microbatch"] for row in details.where(kind=CALL, flags=LAUNCH_ONLY)] == list(range(8))
    assert [row["sequence"] for row in details.where(kind=WAIT, flags=0)] == list(range(1, 16, 2))


def test_collectives_that_pass_our_hooks_are_not_measured(groups, start, folder):
    (tp, _), trainer = groups, start(microbatches=1)
    unhooked = dist.ProcessGroup.allreduce
    trainer.in_forward = lambda: unhooked(tp, [torch.ones(1)]).wait()
    trainer.run(1)
    trainer.finish()
    assert RecordedDetails(folder, 1).line["not_measured"] == {"tp": "bypassed"}


def test_a_call_that_the_backend_splits_is_still_measured(groups, start, folder):
    def communicate():
        with dist._coalescing_manager(tp):
            for _ in range(3):
                dist.reduce_scatter_tensor(torch.ones(2), torch.ones(2), group=tp)

    (tp, _), trainer = groups, start(microbatches=1)
    trainer.in_forward = communicate
    trainer.run(1)
    trainer.finish()
    found, details = collectives(folder)
    assert found == [(CALL, "reduce_scatter", 0, 24, SAMPLED)] and "not_measured" not in details.line


def test_another_thread_gets_no_events_and_no_work_is_kept_alive(groups, start, folder):
    def communicate():
        thread = threading.Thread(target=lambda: dist.all_reduce(torch.ones(1), group=tp))
        thread.start()
        thread.join()
        work = dist.all_reduce(torch.ones(2), group=tp, async_op=True)
        alive = weakref.ref(work)
        del work
        gc.collect(0)
        kept.append(alive() is not None)

    (tp, _), trainer, kept = groups, start(microbatches=1), []
    trainer.in_forward = communicate
    trainer.run(1)
    trainer.finish()
    assert collectives(folder)[0] == [(CALL, "all_reduce", 0, 8, SAMPLED | LAUNCH_ONLY)] and kept == [False]


def test_torchs_own_error_reaches_the_job(groups, start):
    def communicate():
        with pytest.raises(RuntimeError, match="invalid root rank"):
            tp.broadcast(torch.ones(1), 5)

    (tp, _), trainer = groups, start(microbatches=1)
    trainer.in_forward = communicate
    trainer.run(2)
    assert perf.status()["detail"]["state"] == "applied"


@pytest.mark.slow
@pytest.mark.parametrize("make_sim", ["npu"], indirect=True)
def test_a_fault_at_any_hook_costs_one_warning_and_changes_no_gradient(groups, start, monkeypatch, capsys):
    def communicate():
        dist.all_reduce(torch.ones(1), group=tp)
        dist.all_reduce(torch.ones(1), group=tp, async_op=True).wait()

    def attempt(self, action, *arguments):
        nonlocal calls_left
        if self.name == "detail" and self.active:
            calls_left -= 1
            if calls_left == 0:
                return real_attempt(self, lambda: 1 / 0)
        return real_attempt(self, action, *arguments)

    (tp, _), real_attempt, gradients = groups, guard.Guard.attempt, []
    unhooked, failed = dict(vars(dist.ProcessGroup)), True
    monkeypatch.setattr(guard.Guard, "attempt", attempt)
    while failed:
        calls_left = 0
        torch.manual_seed(0)
        trainer = start(layers=1, microbatches=1)
        trainer.layers[0].mlp.inside, calls_left = communicate, len(gradients) + 1
        trainer.run(1)
        gradients.append([parameter.grad.tolist() for parameter in trainer.model.parameters()])
        failed, calls_left = perf.status()["detail"]["state"] == "failed", 0
        assert capsys.readouterr().err.count("detail turned off") == failed
        assert dict(vars(dist.ProcessGroup)) == unhooked
        assert not any(module._forward_hooks for module in trainer.model.modules())
        trainer.finish()
    assert len(gradients) > 15 and all(one == gradients[-1] for one in gradients)
