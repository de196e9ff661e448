"""The cluster's job with every model that a plan must handle: any vocabulary, dense then MoE layers, MTP."""

from megatron.core.models.gpt import GPTModel, gpt_layer_specs

from mindspeed_perf.demo import train


def model_provider(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    args = train.get_args()
    config = config or train.arguments.core_transformer_config_from_args(args)
    local = {"use_transformer_engine": False, "vp_stage": vp_stage}
    layer = layers = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=args.num_experts)
    if args.num_experts:
        layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, **local)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, **local) if args.mtp_num_layers else None
    return GPTModel(
        config,
        layers,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        mtp_block_spec=mtp,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


if __name__ == "__main__":
    train.main(model_provider=model_provider)
