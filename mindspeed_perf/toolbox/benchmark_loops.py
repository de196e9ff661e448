"""Small helpers for benchmark loops."""

from __future__ import annotations

from typing import Any

_label_seed: int | None = None
_label_generator: Any = None


def print_final_results(
    start_time: float,
    end_time: float,
    total_frames_processed: int,
    num_epochs: int,
    model_name: str,
    mode: str,
) -> None:
    """The times are in seconds, from one clock."""
    elapsed_s = end_time - start_time
    throughput = (
        f"{total_frames_processed / elapsed_s:.2f} samples/s" if elapsed_s > 0 else "n/a (no time elapsed)"
    )
    print(
        f"Results for {model_name} ({mode})\n"
        f"  Epochs:     {num_epochs}\n"
        f"  Total time: {elapsed_s:.2f} s\n"
        f"  Samples:    {total_frames_processed}\n"
        f"  Throughput: {throughput}"
    )


def get_dummy_label(num_classes: int) -> Any:
    """One random class index, as a tensor of shape (1,).

    It has a generator of its own, seeded like torch's, so that calling it changes no dropout or shuffle.
    """
    global _label_seed, _label_generator
    import torch

    if not hasattr(num_classes, "__index__") or num_classes < 1:
        raise ValueError(f"num_classes must be a whole number of at least 1, not {num_classes!r}")
    if _label_seed != torch.initial_seed():
        _label_seed = torch.initial_seed()
        _label_generator = torch.Generator().manual_seed(_label_seed)
    return torch.randint(num_classes, (1,), generator=_label_generator, device="cpu")
