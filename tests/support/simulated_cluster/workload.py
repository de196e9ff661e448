"""Makes Megatron's model and optimizer launch work of known length, and follows its loop.

Kernels are launched inside `forward` methods and by hooks on autograd's nodes. So they fall within any
module hook and after any tensor hook, as real kernels do.
"""

from __future__ import annotations

import functools
from collections import Counter

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .tensors import peek, unobserved

_GRAD_NORM = 5  # Its place in what train_step returns.


def _around(owner, name):
    """Decorator: replace `owner.name` by a function that gets the original as its first argument."""

    def replace(wrapper):
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args, **options):
            return wrapper(original, *args, **options)

        setattr(owner, name, wrapped)

    return replace


def _first(value):
    return value[0] if isinstance(value, (list, tuple)) else value


def install(rank):
    from megatron.core.models.gpt import GPTModel

    @_around(GPTModel, "__init__")
    def build(original, model, *args, **options):
        original(model, *args, **options)
        for name, module in model.named_modules():
            _give_cost(rank, name, module, model.config)
        for callback in rank.on_model:
            callback(model)

    def step_optimizer(optimizer, args, options):
        parameters = sum(one.numel() for group in optimizer.param_groups for one in group["params"])
        rank.enter("optimizer")
        ms = rank.job.costs.kernel_ms + parameters * rank.job.costs.optimizer_ns_per_parameter / 1e6
        rank.truth.steps[-1].optimizer_ms += rank.compute("optimizer", ms)

    @_around(Optimizer, "load_state_dict")
    def resume(original, optimizer, saved):
        """torch moves the state to its parameter's device, which to torch's own code is the host."""
        original(optimizer, saved)
        for state in optimizer.state.values():
            state.update({name: state[name].cuda() for name in ("exp_avg", "exp_avg_sq") if name in state})

    register_optimizer_step_pre_hook(step_optimizer)
    _follow_steps(rank)
    _follow_passes(rank)


def _give_cost(rank, name, module, config):
    """A part's kernel goes between its tensor-parallel collectives."""
    tensor_parallel = config.tensor_model_parallel_size
    if name.endswith("core_attention"):
        _launch_at_output(rank, module, "core_attention", tensor_parallel)
    elif name.endswith("linear_proj"):
        _launch_at_input(rank, module, "attention", tensor_parallel)
    elif name.endswith("linear_fc2") and ".experts." in name:
        _launch_at_input(rank, module, "experts", config.expert_tensor_parallel_size)
    elif name.endswith("linear_fc2"):
        _launch_at_input(rank, module, "mlp", tensor_parallel)
    elif name == "output_layer":
        _launch_at_output(rank, module, "output_layer", tensor_parallel)
    elif name == "embedding.word_embeddings":

        @_around(module, "forward")
        def embed(original, tokens):
            backward = _launch(rank, "embedding", tokens.numel(), tensor_parallel)
            return _on_gradient(original(tokens), backward)


def _launch_at_input(rank, module, part, tensor_parallel):
    @_around(module, "forward")
    def forward(original, hidden, *args, **options):
        _on_gradient(hidden, _launch(rank, part, hidden.shape[:-1].numel(), tensor_parallel))
        return original(hidden, *args, **options)


def _launch_at_output(rank, module, part, tensor_parallel):
    @_around(module, "forward")
    def forward(original, *args, **options):
        result = original(*args, **options)
        _on_gradient(_first(result), _launch(rank, part, _first(result).shape[:-1].numel(), tensor_parallel))
        return result


def _launch(rank, part, tokens, tensor_parallel):
    """Launch the forward kernel, and return a function that launches the backward one."""
    ms = rank.job.costs.forward_ms(part, tokens, tensor_parallel)
    rank.compute("recompute" if rank.place.phase == "backward" else part, ms)
    return functools.partial(rank.compute, part, ms * rank.job.costs.backward_factor)


def _on_gradient(tensor, launch):
    def before_node(gradients):
        launch()

    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(before_node)
    return tensor


def _follow_steps(rank):
    from megatron.core import parallel_state
    from megatron.training import global_vars, training

    @_around(training, "train_step")
    def train_step(original, *args, **options):
        if hasattr(global_vars, "get_train_state"):
            finished = global_vars.get_train_state().iteration
        else:
            finished = global_vars.get_args().curr_iteration
        step = rank.begin_step(finished + 1, parallel_state.get_data_parallel_rank())
        result = original(*args, **options)
        with unobserved():
            step.loss = peek(result[0]["lm loss"]) if "lm loss" in result[0] else None
            step.grad_norm = None if result[_GRAD_NORM] is None else peek(result[_GRAD_NORM])
        rank.end_step()
        return result


def _follow_passes(rank):
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.core.utils import get_attr_wrapped_model

    forwards = Counter()
    awaiting_backward = {}

    @_around(schedules, "forward_step")
    def forward_step(original, step_function, data_iterator, model, *args, **options):
        if not model.training:
            return original(step_function, data_iterator, model, *args, **options)
        chunk = get_attr_wrapped_model(model, "vp_stage") or 0
        microbatch = forwards[rank.place.step, chunk]
        forwards[rank.place.step, chunk] += 1

        # Inside Megatron's timer, where a fault in the script's own code would be.
        @functools.wraps(step_function)
        def entering(*args, **options):
            rank.enter("forward", microbatch, chunk)
            return step_function(*args, **options)

        with rank.timing_pass("forward", microbatch, chunk):
            result = original(entering, data_iterator, model, *args, **options)
        awaiting_backward[id(_first(result[0]))] = microbatch, chunk
        return result

    @_around(schedules, "backward_step")
    def backward_step(original, input_tensor, output, *args, **options):
        microbatch, chunk = awaiting_backward.pop(id(_first(output)))
        _on_gradient(_first(output), functools.partial(rank.enter, "backward", microbatch, chunk))
        with rank.timing_pass("backward", microbatch, chunk):
            return original(input_tensor, output, *args, **options)

    @_around(RerunDataIterator, "__next__")
    def read_batch(original, iterator):
        place = rank.place
        if place.phase == "forward":
            rank.enter("data", place.microbatch, place.chunk)
        try:
            return original(iterator)
        finally:
            rank.place = place
