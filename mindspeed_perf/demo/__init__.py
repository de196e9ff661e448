"""A small training job: a byte-level GPT, through Megatron's own `pretrain()`."""
