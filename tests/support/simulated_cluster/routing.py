"""A `Job.hook` that decides where a MoE model's tokens go."""

_HOOK = """
import torch

def steer(model):
    for layer in model.decoder.layers:
        def gating(hidden, real=layer.mlp.router.gating, layer=layer.layer_number):
            logits, step = real(hidden), rank.place.step
            count, experts = logits.shape[:-1].numel(), logits.shape[-1]
            chosen = torch.arange(count) % experts
            chosen[: round(count * ({share}))] = {expert}
            return logits + 50 * torch.eye(experts)[chosen].view(logits.shape).to(logits.device)

        layer.mlp.router.gating = gating

rank.on_model.append(steer)
"""


def routing(share: str = "0", expert: int = 0) -> str:
    """That share of the tokens goes to one expert, and the rest to all evenly. It may use step and layer."""
    return _HOOK.format(share=share, expert=expert)
