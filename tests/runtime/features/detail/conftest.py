import pytest
import torch

import mindspeed_perf as perf
from tests.support.in_process import Trainer


class Work(torch.nn.Linear):
    """Launches a simulated kernel in its forward, and one twice as long in its backward."""

    def __init__(self, sim, ms):
        super().__init__(4, 4)
        self.sim, self.ms, self.inside = sim, ms, lambda: None

    def forward(self, hidden):
        self.sim.launch(self.ms)
        self.inside()
        output = super().forward(hidden)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda gradients: self.sim.launch(2 * self.ms) and None)
        return output


class Layer(torch.nn.Module):
    def __init__(self, sim, number):
        super().__init__()
        self.layer_number, self.self_attention, self.mlp = number, Work(sim, 1), Work(sim, 3)
        self.call_mlp = self.mlp.__call__

    def forward(self, hidden_states):
        hidden = hidden_states + self.self_attention(hidden_states)
        return hidden + self.call_mlp(hidden), None


class Stage(torch.nn.Module):
    """Has the names of a GPT model's middle stage."""

    def __init__(self, sim, layers):
        super().__init__()
        self.decoder = torch.nn.Module()
        self.decoder.layers = torch.nn.ModuleList(Layer(sim, number + 1) for number in range(layers))

    def forward(self, hidden):
        for layer in self.decoder.layers:
            hidden, _ = layer(hidden_states=hidden)
        return hidden


class ModelTrainer(Trainer):
    """Its forwards and backwards are those of a torch module."""

    def __init__(self, sim, megatron, monkeypatch, layers, **options):
        super().__init__(sim, megatron, monkeypatch, **options)
        self.model = Stage(sim, layers)
        self.layers = self.model.decoder.layers
        self.after_passes = lambda: None

    def run(self, steps):
        for _ in range(steps):
            self.module.train_step(self._forward_model, None, [self.model])
            self.args.curr_iteration += 1

    def finish(self):
        self.sim.wait_until(self.sim.busy_until_ms)
        perf.undo()

    def _forward_model(self, data_iterator, model):
        self.in_forward()
        return model(torch.ones(2, 4, requires_grad=True))

    def _train_step(self, forward_step, data_iterator, model):
        for _ in range(self.microbatches):
            with self.timed("forward-compute", 2):
                output = forward_step(data_iterator, model[0])
            with self.timed("backward-compute", 2):
                output.sum().backward()
        self.after_passes()
        self.sim.wait_until(self.sim.busy_until_ms)
        return {}, 0


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(sim, megatron, patch, monkeypatch, folder):
    def start(every=1, layers=2, settings=None, **options):
        patch(MINDSPEED_PERF_DIR=folder, MINDSPEED_PERF_DETAIL_EVERY=every, **settings or {})
        monkeypatch.setattr(
            "mindspeed_perf.stacks.job_state.microbatches", lambda: options.get("microbatches", 4)
        )
        return ModelTrainer(sim, megatron, monkeypatch, layers, **options)

    return start
