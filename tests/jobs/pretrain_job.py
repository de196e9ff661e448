"""The demo's job, which also prints each step's loss in full. Other jobs can wrap its `main`."""

from __future__ import annotations

import sys
from typing import Any, Callable

from mindspeed_perf.demo import train

LOSS_MARK = "microbatch-loss"  # tests/support/launch.py reads these lines.


def finished_iterations() -> int:
    if hasattr(train.global_vars, "get_train_state"):  # Newer releases no longer count in the arguments.
        return train.global_vars.get_train_state().iteration
    return train.get_args().curr_iteration


def reporting_losses(forward_step: Callable[..., Any]) -> Callable[..., Any]:
    """Print from the loss function, which leaves Megatron's loop as it is."""

    def step(data_iterator: Any, model: Any) -> Any:
        output, loss_func = forward_step(data_iterator, model)

        def reporting_loss_func(token_losses: Any) -> Any:
            loss, tokens, logged = loss_func(token_losses)
            if model.training:
                iteration = finished_iterations() + 1
                # One write, so that the lines of two ranks cannot mix.
                sys.stdout.write(f"\n{LOSS_MARK} {iteration} {loss.item()!r} {tokens.item()}\n")
                sys.stdout.flush()
            return loss, tokens, logged

        return output, reporting_loss_func

    return step


def main(forward_step: Callable[..., Any] = train.forward_step, **pieces: Any) -> None:
    train.main(forward_step=reporting_losses(forward_step), **pieces)


if __name__ == "__main__":
    main()
