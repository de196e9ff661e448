"""Maps the device's random generator to the CPU's, from which dropout now draws."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch
from torch.utils.data import DataLoader


def redirect() -> None:
    generator = torch.default_generator

    def seed(value: int) -> None:
        generator.manual_seed(int(value))

    replacements = {
        "get_rng_state": lambda device=None: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
        "set_rng_state_all": lambda new_states: generator.set_state(next(iter(new_states))),
        "manual_seed": seed,
        "manual_seed_all": seed,
        "initial_seed": generator.initial_seed,
    }
    vars(torch.cuda.random).update(replacements)
    vars(torch.cuda).update(
        replacements, default_generators=_DefaultGenerators(), _lazy_call=lambda call, **options: call()
    )
    _give_loaders_their_own_generator()
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(_is_news)


class _DefaultGenerators(tuple):  # type: ignore[type-arg]
    """Answers any index, the CPU device from `current_device()` included. To torch's loops it is empty."""

    def __getitem__(self, device: object) -> Any:
        return torch.default_generator


def _give_loaders_their_own_generator() -> None:
    """`iter(loader)` draws a seed. After a resume, that draw would shift every dropout mask."""
    iterate = DataLoader.__iter__

    @functools.wraps(iterate)
    def iterate_apart(loader: Any) -> Any:
        if loader.generator is None:
            loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        return iterate(loader)

    DataLoader.__iter__ = iterate_apart


def _is_news(record: logging.LogRecord) -> bool:
    """With one generator for both, Megatron would warn of this at every dropout."""
    return "CPU RNG state changed" not in str(record.msg)
