"""Everything that knows Megatron by name: the patch engine, the releases and one module per seam."""
