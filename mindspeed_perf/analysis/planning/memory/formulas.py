"""What one rank holds by the model's shape alone. It fills in what the run did not measure."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.stacks.configuration.choices import Configuration

# For a run that recorded no shape. Only their proportions count, since the measured totals scale them.
_USUAL_HIDDEN, _USUAL_SEQUENCE, _USUAL_HEAD_SIZE = 4096, 4096, 128
_FP32 = 4


class Mlp(NamedTuple):
    dense_parameters: float
    expert_parameters: float
    activation_bytes: float
    #: Its widest activation, and its largest weight.
    widest_bytes: float
    largest_parameters: float


class Formulas:
    """Activations are those of one microbatch of the recorded size."""

    def __init__(self, job: RecordedJob) -> None:
        shape, layout, options = job.run.header.model, job.run.layout, job.options
        self._shape, self._layout, self._options, arguments = shape, layout, options, options.arguments
        hidden = self._hidden = shape.hidden_size or _USUAL_HIDDEN
        sequence, tp = shape.seq_length or _USUAL_SEQUENCE, layout.tp_size
        heads = shape.num_attention_heads or max(1, hidden // _USUAL_HEAD_SIZE)
        channels = shape.kv_channels or hidden / heads
        query, key = heads * channels, (shape.num_query_groups or heads) * channels
        value = self.value_bytes = options.parameter_bytes
        is_fp32 = value == _FP32
        tokens = self._tokens = job.configuration.micro_batch_size * sequence / layout.cp_size
        vocabulary = (shape.padded_vocab_size or shape.vocab_size or 0) / tp

        splits_sequence = bool(arguments.get("sequence_parallel"))
        #: A layer's input, which is also what goes from stage to stage.
        self.hidden_bytes = tokens * hidden * value / (tp if splits_sequence else 1)
        #: A norm's input and output, and the mask of the dropout.
        self._around_bytes = self.hidden_bytes * (2 + bool(arguments.get("hidden_dropout")) / value)
        self.attention_parameters = hidden * 2 * (query + key) / tp
        self.attention_bytes = self._around_bytes + tokens * 2 * (query + key) * value / tp
        #: The attention's scores. A fused kernel never stores them.
        self.scores_bytes = 0.0 if self._fuses_attention else tokens * sequence * heads * value / tp
        has_dropout = bool(arguments.get("attention_dropout"))
        in_two_types = not is_fp32 and bool(arguments.get("attention_softmax_in_fp32"))
        #: The softmax's output, and the dropout's with its mask, which some kernels store as whole values.
        self.most_core_bytes = self.scores_bytes * (1 + 2 * in_two_types + 2 * has_dropout)
        self.core_bytes = self.most_core_bytes - self.scores_bytes * has_dropout * (1 - 1 / value)
        self.core_output_bytes = tokens * query * value / tp
        #: Megatron keeps a buffer for the scores, and one for the gathered sequence.
        self.buffer_bytes = self.scores_bytes + self.hidden_bytes * tp * splits_sequence
        self.table_parameters = vocabulary * hidden
        self.is_tied = not shape.untie_embeddings_and_output_weights
        #: The loss keeps the logits in fp32. Those in half precision exist for a moment.
        self.logits_bytes = tokens * vocabulary * _FP32
        self.half_logits_bytes = 0 if is_fp32 else tokens * vocabulary * value
        self.mtp_layers = shape.mtp_num_layers or 0
        self.mtp_projection_parameters = 2 * hidden**2 / tp
        #: For each parameter: a weight's gradient exists by itself before it is added to the others.
        self.loose_gradient_bytes = 0 if arguments.get("gradient_accumulation_fusion", True) else value

        self._replicated_bytes = value + options.gradient_bytes
        #: For each parameter. They are made in the first optimizer step.
        self._moment_bytes = _FP32 if arguments.get("optimizer") == "sgd" else 2 * _FP32
        copy_bytes = 0 if is_fp32 else _FP32 - (value if arguments.get("reuse_fp32_param") else 0)
        self._state_bytes = (
            self._moment_bytes + copy_bytes + (0 if options.gradient_bytes == _FP32 else _FP32)
        )

    @property
    def _fuses_attention(self) -> bool:
        arguments, is_mindspeed = self._options.arguments, self._options.is_mindspeed
        if arguments.get("use_fusion_attn_v2") or (is_mindspeed and arguments.get("use_flash_attn", True)):
            return True
        if is_mindspeed or arguments.get("attention_backend") in ("unfused", "local"):
            return False
        return arguments.get("transformer_impl") != "local" or bool(arguments.get("use_flash_attn"))

    @property
    def may_use_torchs_optimizer(self) -> bool:
        """Megatron does without Transformer Engine and Apex. On a GPU it copies all of one moment at once."""
        return self._options.arguments.get("transformer_impl") == "local" and not self._options.is_mindspeed

    @property
    def _expert_tensor_shards(self) -> int:
        return self._options.expert_tensor_shards or self._layout.tp_size

    def has_experts(self, layer: int) -> bool:
        """Layers count from 0."""
        frequency = self._options.arguments.get("moe_layer_freq")
        if not self._shape.num_experts:
            return False
        if isinstance(frequency, list):
            return layer >= len(frequency) or bool(frequency[layer])
        dense_first = self._options.count("first_k_dense_replace") or 0
        return layer >= dense_first and layer % (self._options.count("moe_layer_freq") or 1) == 0

    def mlp(self, has_experts: bool) -> Mlp:
        shape, hidden, tp = self._shape, self._hidden, self._layout.tp_size
        inputs, width = 2 if shape.gated_linear_unit else 1, shape.ffn_hidden_size or 4 * hidden
        column_bytes = self._tokens * self.value_bytes
        if not has_experts:
            return Mlp(
                (inputs + 1) * hidden * width / tp,
                0,
                self._around_bytes + (inputs + 1) * column_bytes * width / tp,
                inputs * column_bytes * width / tp,
                inputs * hidden * width / tp,
            )
        experts, chosen = shape.num_experts or 1, shape.moe_router_topk or 2
        shared, width = shape.moe_shared_expert_intermediate_size or 0, shape.moe_ffn_hidden_size or width
        expert_weight = hidden * width / self._expert_tensor_shards
        used = (chosen * width + shared) / tp
        return Mlp(
            (inputs + 1) * hidden * shared / tp + hidden * experts,
            (inputs + 1) * expert_weight * experts / self._layout.ep_size,
            self._around_bytes + 2 * chosen * self.hidden_bytes + (inputs + 1) * column_bytes * used,
            inputs * column_bytes * used,
            inputs * expert_weight,
        )

    def state_shares(self, configuration: Configuration) -> tuple[float, float]:
        """Of its dense parameters and of its experts: the share whose optimizer state a rank holds."""
        if not configuration.distributed_optimizer:
            return 1.0, 1.0
        layout = self._layout
        replicas = configuration.dp_size * layout.cp_size
        instances = self._options.count("num_distributed_optimizer_instances") or 1
        expert_replicas = replicas * layout.tp_size / (layout.ep_size * self._expert_tensor_shards)
        return 1 / max(1, replicas / instances), 1 / max(1, expert_replicas / instances)

    def moments_share(self, configuration: Configuration) -> float:
        """Of the resident memory."""
        share = self.state_shares(configuration)[0]
        return self._moment_bytes * share / self.bytes_per_parameter(share)

    def bytes_per_parameter(self, state_share: float) -> float:
        return self._replicated_bytes + self._state_bytes * state_share
