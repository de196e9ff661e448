"""The arguments that decide when Megatron needs memory, and who manages it."""

#: The first iteration that each of these selects opens communicators for its collectives.
LOGGING_INTERVALS = ("log_interval", "tensorboard_log_interval")
#: Each makes MindSpeed install an allocator of its own, which torch_npu does not report.
OWN_ALLOCATOR = (
    "smart_swap",
    "memory_fragmentation",
    "adaptive_recompute_device_swap",
    "adaptive_memory_optimization",
)
#: With this, Megatron schedules Python's garbage collection itself.
MANUAL_GC = "manual_gc"
