"""The arguments that cannot change a job's speed, and that often differ between its launches."""

from __future__ import annotations

import re

# Those of saving, evaluating and logging are not among them: how often a job does that costs time.
_NEUTRAL = re.compile(
    r"""
    # Where things are.
      (^|_)(path|dir|folder|file|url|uri|addr|port|name|id|project|entity)$ | ^(save|split)$
    # How the job starts, and from what.
    | (^|_)(load|seed|init|initialization|resume)(_|$) | ^(use_checkpoint|use_\w+_from_checkpoint|override)_
    | ^(pretrained_checkpoint|finetune|ckpt_step|auto_detect_ckpt_format|dist_ckpt_strictness)$
    # How far it has come, and when it ends.
    | ^(iteration|rank|local_rank|train_(iters|samples|tokens)|do_(train|valid|test))$
    | ^(exit|curr|current|consumed|skipped)_ | (^|_)timeout(_|$) | _so_far$
    # What it learns.
    | (^|_)(lr|weight_decay|loss_scale)(_|$) | ^(adam_(beta\d|eps)|sgd_momentum|clip_grad|hysteresis)$
    """,
    re.VERBOSE,
)
# These have "load" or "path" in their names in another sense.
_ALWAYS_MATTERS = re.compile(r"^moe_|balanc|^use_\w+_path$")


def can_affect_speed(argument: str) -> bool:
    """An argument that is not known is taken to."""
    return bool(_ALWAYS_MATTERS.search(argument)) or not _NEUTRAL.search(argument)
