"""What Megatron's timers are called, and what each one covers."""

from __future__ import annotations

from mindspeed_perf.schema.spans import SpanKind

LOG_LEVEL_FLAG = "--timing-log-level"
TOP_LOG_LEVEL = 2
SCHEDULE = "forward-backward"
BACKWARD = "backward-compute"
LOAD_CHECKPOINT = "load-checkpoint"
#: After these, a stage's activations or gradients have been freed.
WORK = ("forward-compute", BACKWARD, "optimizer")
#: Megatron's NaN check and its gradient norm wait for the device inside these.
WAITING_FOR_DEVICE = ("all-grads-sync", "optimizer")
_KINDS = {
    "forward-compute": SpanKind.FORWARD,
    BACKWARD: SpanKind.BACKWARD,
    "batch-generator": SpanKind.BATCH,
    "all-grads-sync": SpanKind.GRAD_SYNC,
    "params-all-gather": SpanKind.PARAM_GATHER,
    "optimizer": SpanKind.OPTIMIZER,
}


def kind_of(name: str) -> SpanKind:
    """The set of names is open, so families are told by their endings."""
    if name in _KINDS:
        return _KINDS[name]
    if str(name).endswith(("forward-send", "backward-send", "forward-recv", "backward-recv")):
        return SpanKind.P2P
    return SpanKind.SHARED_GRAD_SYNC if str(name).endswith("-grads-all-reduce") else SpanKind.OTHER


#: The optimizer's update of the weights, which holds no collective.
OPTIMIZER_UPDATE = "optimizer-inner-step"
#: The names of the timers that sum tied embeddings over a pipeline's two ends begin with this.
EMBEDDING_SYNC = "embedding"
