#!/usr/bin/env bash
# Launches a Megatron-LM script on NVIDIA GPUs, with mindspeed_perf on. --help lists the settings.
#
#   scripts/launch_cuda.sh pretrain_gpt.py --num-layers 24 ...
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/launch_cuda.sh pretrain_gpt.py ...
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/launch_common.sh"

VISIBLE_DEVICES_VARIABLE=CUDA_VISIBLE_DEVICES

count_installed_devices() {
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU ' || true
}

prepare_environment() {
    # Megatron demands 1 for tensor parallelism. FSDP demands more, so a value already set is kept.
    export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
}

launch "$@"
