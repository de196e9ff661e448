"""Times the parts of the model. One part is open at a time, and the next one's start ends it.

Forwards are timed by module hooks, and backwards by hooks on autograd's nodes between the parts. A full
backward hook would turn a stage's output into a view, which Megatron refuses. A hook on a tensor that later
gets another node, as a checkpoint's output does, would silence the job's own hooks on that tensor.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch

from mindspeed_perf.runtime.features.detail.activations import RecomputedBytes, RetainedBytes
from mindspeed_perf.runtime.features.detail.sampling import Sampler
from mindspeed_perf.runtime.features.detail.tracker import Tracker
from mindspeed_perf.runtime.hooks import HookSet, hooks_at
from mindspeed_perf.runtime.recording.step import Detail
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.schema.details import BYPASSED, EXPERTS, LAYERS, DetailKind, ModelPart
from mindspeed_perf.schema.spans import SAMPLED, SpanKind
from mindspeed_perf.stacks import hook_targets, timer_names
from mindspeed_perf.stacks.model_structure import Chunk, hidden_states

Function = Callable[..., Any]


class Part(NamedTuple):
    name: ModelPart
    layer: int
    parameters: int


class LayerTiming:
    def __init__(self, tracker: Tracker, sampler: Sampler, signals: Signals) -> None:
        self._tracker = tracker
        self._sampler = sampler
        self._backward_stopped = signals.timer_stopped[timer_names.BACKWARD]
        self._retained = RetainedBytes()
        self._recomputed = RecomputedBytes()
        self._recomputation_hooks = HookSet()
        self._handles: list[Any] = []
        self._part: Part | None = None
        self._detail: Detail | None = None
        self._experts: Detail | None = None
        #: The layers, and the experts, whose hooks have yet to fire.
        self._silent: dict[str, set[int]] = {LAYERS: set(), EXPERTS: set()}

    def hook(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.is_recognised and not _is_compiled(chunk.model):
                self._hook_parts(chunk)
            else:
                self._tracker.not_measured[LAYERS] = BYPASSED
            if isinstance(chunk.model, torch.nn.Module):
                self._before(chunk.model, self._model_began)
                self._after(chunk.model, self._model_ended)
        owners = [self._tracker.guard]
        hooks = self._recomputation_hooks
        hooks.add(hooks_at(hook_targets.CHECKPOINT_BACKWARD, owners, self._wrap_checkpoint_backward))
        hooks.add(hooks_at(hook_targets.RECOMPUTE_OUTPUT, owners, self._wrap_recomputation))
        hooks.install(late=False)
        self._backward_stopped.connect(self._tracker.guard, self._backward_ended)

    def unhook(self) -> None:
        self._backward_stopped.disconnect(self._tracker.guard)
        self._recomputation_hooks.close()
        while self._handles:
            self._handles.pop().remove()

    def note_what_bypassed_us(self) -> None:
        for subject, layers in self._silent.items():
            if layers:
                self._tracker.not_measured.setdefault(subject, BYPASSED)

    def _hook_parts(self, chunk: Chunk) -> None:
        if chunk.embedding is not None:
            embedding = Part(ModelPart.EMBEDDING, -1, _parameters(chunk.embedding))
            self._before(chunk.embedding, self._embedding_began, embedding)
            self._after(chunk.embedding, self._part_ended, embedding)
        for layer in chunk.layers:
            mlp_name = ModelPart.MLP if layer.experts is None else ModelPart.MOE
            mlp = Part(mlp_name, layer.number, _parameters(layer.mlp))
            attention = Part(ModelPart.ATTENTION, layer.number, _parameters(layer.module) - mlp.parameters)
            self._before(layer.module, self._layer_began, attention)
            self._before(layer.mlp, self._mlp_began, attention, mlp)
            self._after(layer.module, self._part_ended, mlp)
            self._silent[LAYERS].add(layer.number)
            if layer.experts is not None:
                self._before(layer.experts, self._experts_began, layer.number)
                self._after(layer.experts, self._experts_ended)
                self._silent[EXPERTS].add(layer.number)
        if chunk.mtp is not None:
            mtp = Part(ModelPart.MTP, -1, _parameters(chunk.mtp))
            self._before(chunk.mtp, self._head_began, mtp)
            self._after(chunk.mtp, self._part_ended, mtp)
        if chunk.before_output is not None:
            output = Part(ModelPart.OUTPUT_LAYER, -1, _parameters(chunk.output_layer))
            self._after(chunk.before_output, self._head_began, output)
            self._after(chunk.model, self._part_ended, output)

    def _before(self, module: Any, action: Function, *parts: Any) -> None:
        """In a sampled pass, `action` gets that pass, the module's input and `parts`."""

        # Without kwargs if the hook was removed while torch went through the module's hooks.
        def hook(module: Any, args: tuple[Any, ...], kwargs: Any = None) -> None:
            self._tracker.run(self._if_sampled, action, hidden_states(args, kwargs or {}), parts)

        self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _after(self, module: Any, action: Function, *parts: Any) -> None:
        """The same, with the module's output."""

        def hook(module: Any, args: tuple[Any, ...], output: Any) -> None:
            self._tracker.run(self._if_sampled, action, output, parts)

        self._handles.append(module.register_forward_hook(hook))

    def _if_sampled(self, action: Function, value: Any, parts: tuple[Any, ...]) -> None:
        within = self._sampler.sampled_pass()
        if within is not None:
            action(within, value[0] if isinstance(value, (tuple, list)) and value else value, *parts)

    def _on_gradient(self, tensor: Any, action: Function, part: Part | None) -> None:
        def hook(gradients: Any) -> None:
            self._tracker.run(action, part)

        node = getattr(tensor, "grad_fn", None)
        if node is not None:
            self._handles.append(node.register_prehook(hook))

    def _model_began(self, within: Span, tokens: Any) -> None:
        self._retained.begin_forward(within)

    def _model_ended(self, within: Span, output: Any) -> None:
        self._end()
        self._retained.end_forward()
        self._on_gradient(output, self._begin_backward, None)

    def _embedding_began(self, within: Span, tokens: Any, part: Part) -> None:
        if self._part is None:  # MTP calls the embedding too.
            self._begin_forward(within, part)

    def _layer_began(self, within: Span, hidden: Any, attention: Part) -> None:
        self._begin_forward(within, attention)

    def _mlp_began(self, within: Span, hidden: Any, attention: Part, mlp: Part) -> None:
        if self._part is attention:
            self._silent[LAYERS].discard(mlp.layer)
            self._begin_forward(within, mlp)
            self._on_gradient(hidden, self._begin_backward, attention)

    def _head_began(self, within: Span, hidden: Any, part: Part) -> None:
        """For MTP and the output layer. The final norm before them belongs to no part."""
        self._begin_forward(within, part)
        self._on_gradient(hidden, self._end_if_open, part)

    def _part_ended(self, within: Span, output: Any, part: Part) -> None:
        if self._part is part:
            self._end()
            self._on_gradient(output, self._begin_backward, part)

    def _experts_began(self, within: Span, tokens: Any, layer: int) -> None:
        if within.watch.kind is SpanKind.FORWARD and isinstance(tokens, torch.Tensor):
            self._silent[EXPERTS].discard(layer)
            detail = self._experts = self._tracker.begin(EXPERTS, DetailKind.EXPERTS, within, EXPERTS)
            if detail is not None:
                # The input has a row for each token, and its shape is on the host.
                detail.layer, detail.tokens = layer, tokens.shape[:-1].numel()
                detail.span.flags |= SAMPLED
                self._tracker.parent = detail

    def _experts_ended(self, within: Span, output: Any) -> None:
        detail, self._experts = self._experts, None
        if detail is not None:
            self._tracker.end(detail)
            self._tracker.parent = self._detail

    def _begin_forward(self, within: Span, part: Part) -> None:
        if within.watch.kind is SpanKind.BACKWARD:
            self._begin(within, part, DetailKind.LAYER_RECOMPUTE)
            return
        self._begin(within, part, DetailKind.LAYER_FORWARD)
        if self._detail is not None:
            self._detail.parameters = part.parameters
            self._retained.begin_part(self._detail)

    def _begin_backward(self, part: Part | None) -> None:
        within = self._sampler.sample_backward()
        if within is not None and part is not None:
            self._begin(within, part, DetailKind.LAYER_BACKWARD)

    def _backward_ended(self, span: Span) -> None:
        self._tracker.run(self._end)

    def _begin(self, within: Span, part: Part, kind: DetailKind) -> None:
        self._end()
        detail = self._tracker.begin(part.name.value, kind, within, LAYERS)
        self._part, self._detail, self._tracker.parent = part, detail, detail
        if detail is not None:
            detail.layer = part.layer
            detail.span.flags |= SAMPLED
            if kind is DetailKind.LAYER_RECOMPUTE:
                self._recomputed.begin_part(part.name.value, part.layer, within)

    def _end_if_open(self, part: Part) -> None:
        if self._part is part:
            self._end()

    def _end(self) -> None:
        detail, self._detail, self._part, self._tracker.parent = self._detail, None, None, None
        if detail is not None:
            self._tracker.end(detail)
            self._recomputed.end_part(detail)

    def _wrap_checkpoint_backward(self, original: Function) -> Function:
        """It repeats `run_function`, and then runs that work's backward."""

        @functools.wraps(original)
        def backward(context: Any, *gradients: Any) -> Any:
            around = self._part
            self._tracker.run(self._time_run_function, context)
            result = original(context, *gradients)
            if self._part is not around:  # The checkpoint held whole layers, and the first is done.
                self._tracker.run(self._end)
            return result

        return backward

    def _time_run_function(self, context: Any) -> None:
        if self._part is not None and hasattr(context, "run_function"):
            context.run_function = self._wrap_recomputation(context.run_function)

    def _wrap_recomputation(self, original: Function) -> Function:
        """Takes selective recomputation out of the backward that it interrupts."""

        def recompute(*args: Any, **kwargs: Any) -> Any:
            interrupted = self._tracker.run(self._switch_open_part, DetailKind.LAYER_RECOMPUTE)
            result = original(*args, **kwargs)
            if interrupted is not None and self._part is interrupted:
                self._tracker.run(self._switch_open_part, DetailKind.LAYER_BACKWARD)
            return result

        return recompute

    def _switch_open_part(self, kind: DetailKind) -> Part | None:
        part, within = self._part, self._sampler.sampled_pass()
        if part is None or within is None or within.watch.kind is not SpanKind.BACKWARD:
            return None
        self._begin(within, part, kind)
        return part


def _parameters(module: Any) -> int:
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())


def _is_compiled(model: Any) -> bool:
    """A hook inside compiled code never fires, or makes the compiler run again."""
    return any(
        "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
