"""Trains a byte-level GPT through Megatron's `pretrain()`, as a `pretrain_gpt.py` would.

It takes Megatron's flags and `--text FILE`. It does not import the patch: start it with
`torchrun ... -m mindspeed_perf run [--cpu]`. Other scripts can pass their own pieces to `main`.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import random
from typing import Any, Callable, Iterator

import torch

from mindspeed_perf.cpu_mode import wheels
from mindspeed_perf.demo import text

wheels.prepare()

from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.training import argument_utils, arguments, get_args, get_timers, global_vars  # noqa: E402
from megatron.training import training as megatron_training  # noqa: E402

# NullTokenizer only tells Megatron the vocabulary's size: the bytes are the tokens already.
# Some releases add an end-of-text token to it, and the others pad it, to 256 either way.
_DEFAULTS = {"tokenizer_type": "NullTokenizer", "vocab_size": text.VOCABULARY_SIZE - 1}


class ByteWindows:
    """Windows at random places in a text. A sample depends only on its index, so a resume repeats it."""

    def __init__(self, content: bytes, sequence_length: int, samples: int, seed: int) -> None:
        self._tokens = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        self._sequence_length = sequence_length
        self._samples = samples
        self._seed = seed

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = random.Random(f"{self._seed}:{index}").randrange(len(self._tokens) - self._sequence_length)
        window = self._tokens[start : start + self._sequence_length + 1].long()
        return {"tokens": window[:-1], "labels": window[1:]}


def datasets_provider(sample_counts: list[int], vp_stage: int | None = None) -> tuple[Any, Any, None]:
    args = get_args()
    train, valid = (
        ByteWindows(part, args.seq_length, samples, args.seed) if samples else None
        for part, samples in zip(text.split(args.text, args.seq_length), sample_counts)
    )
    return train, valid, None


# Every rank reads the text itself, so tensor-parallel peers need no broadcast.
vars(datasets_provider)["is_distributed"] = True


def model_provider(
    pre_process: bool = True,
    post_process: bool = True,
    vp_stage: int | None = None,
    config: Any = None,
    pg_collection: Any = None,
) -> Any:
    args = get_args()
    return GPTModel(
        config=config or arguments.core_transformer_config_from_args(args),
        transformer_layer_spec=get_gpt_layer_local_spec(normalization=args.normalization),
        vocab_size=text.VOCABULARY_SIZE,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


def get_batch(data_iterator: Iterator[dict[str, Any]]) -> tuple[Any, Any]:
    batch = next(data_iterator)
    return batch["tokens"].cuda(non_blocking=True), batch["labels"].cuda(non_blocking=True)


def loss_func(token_losses: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The summed loss, the number of tokens, and both again for Megatron's log."""
    loss = token_losses.float().sum()
    tokens = torch.full((), token_losses.numel(), dtype=torch.int, device=loss.device)
    return loss, tokens, {"lm loss": torch.stack([loss.detach(), tokens.float()])}


def forward_step(data_iterator: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Callable[..., Any]]:
    timers = get_timers()
    timers("batch-generator", log_level=2).start()
    tokens, labels = get_batch(data_iterator)
    timers("batch-generator").stop()
    positions = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
    future = (positions[0, None, :] > positions[0, :, None])[None, None]
    return model(tokens, positions, future, labels=labels), loss_func


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--text", metavar="FILE", help="the text to train on (default: Python's reference)")
    return parser


def main(
    forward_step: Callable[..., Any] = forward_step,
    model_provider: Callable[..., Any] = model_provider,
    datasets_provider: Callable[..., Any] = datasets_provider,
    add_arguments: Callable[[argparse.ArgumentParser], argparse.ArgumentParser] = add_arguments,
) -> None:
    pretrain = functools.partial(
        megatron_training.pretrain,
        train_valid_test_dataset_provider=datasets_provider,
        model_provider=model_provider,
        model_type=ModelType.encoder_or_decoder,
        forward_step_func=forward_step,
    )
    if "cfg_container" in inspect.signature(pretrain).parameters:
        # From 0.18 on, the script parses the arguments and hands over a configuration.
        args = arguments.parse_and_validate_args(add_arguments, args_defaults=_DEFAULTS)
        config = argument_utils.pretrain_cfg_container_from_args(args)
        if hasattr(global_vars, "set_run_config"):
            global_vars.set_run_config(config)
        pretrain(cfg_container=config)
    else:
        pretrain(extra_args_provider=add_arguments, args_defaults=_DEFAULTS)
    # Left to the interpreter's exit, a process group's threads can abort the process.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
