#!/usr/bin/env bash
# Launches a Megatron-LM script on NVIDIA GPUs, with mindspeed_perf on. --help lists the settings.
#
#   scripts/launch_cuda.sh pretrain_gpt.py --num-layers 24 ...
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/launch_cuda.sh pretrain_gpt.py ...
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/launch_common.sh"

VISIBLE_DEVICES_VARIABLE=CUDA_VISIBLE_DEVICES
EXTRA_USAGE="  CUDA_DEVICE_MAX_CONNECTIONS  (default: 1 where Megatron requires it for ARGS, and otherwise not set)"

count_installed_devices() {
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU ' || true
}

# Also true if the driver does not say, since Megatron accepts one connection on a newer GPU too.
has_gpu_before_blackwell() {
    local capabilities
    capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || return 0
    grep -qvE '^[1-9][0-9]+\.' <<<"$capabilities"
}

# The file in which the job's Megatron checks its arguments, looked for in the order that Python would.
# The working directory comes last, for scripts in a subfolder that add the checkout to the path themselves.
find_megatron_checks() {
    local folder file listed installed
    IFS=: read -ra listed <<<"${PYTHONPATH:-}"
    installed=$(python3 -c 'import importlib.util as u
print(list(u.find_spec("megatron").submodule_search_locations)[0] + "/..")' 2>/dev/null) || true
    for folder in "$(dirname "$(readlink -f "${JOB[0]}")")" ${listed[@]+"${listed[@]}"} "$installed" .; do
        for file in "${folder:-.}"/megatron/{training/,}arguments.py; do
            if [[ -f $file ]]; then echo "$file" && return; fi
        done
    done
}

is_above_one() {
    [[ $(flag_value "$1") =~ ^0*([2-9]|[1-9][0-9]+)$ ]]
}

# Follows Megatron's validate_args. A release is known by the text of its check, which forks keep.
# A Megatron that is not found is taken to be recent.
megatron_requires_one_connection() {
    local checks
    checks=$(find_megatron_checks)
    if has_flag --yaml-cfg; then
        return 0 # The layout is in a file, whose check may demand 1 and never refuses it.
    elif grep -qsF 'Using async gradient all reduce requires' "$checks"; then
        # Up to 0.11: on every GPU, and by default even without tensor parallelism.
        ! has_flag --no-async-tensor-model-parallel-allreduce ||
            { has_flag --sequence-parallel && is_above_one --tensor-model-parallel-size; }
    elif uses_fsdp || has_flag --overlap-moe-expert-parallel-comm; then
        return 1
    elif is_above_one --tensor-model-parallel-size; then
        # 0.12 exempts Blackwell for context parallelism only.
        grep -qsF 'context_parallel_size > 1 and get_device_arch_version' "$checks" || has_gpu_before_blackwell
    else
        is_above_one --context-parallel-size && has_gpu_before_blackwell
    fi
}

prepare_environment() {
    # One connection keeps streams from overlapping, and FSDP refuses it.
    if [[ -z ${CUDA_DEVICE_MAX_CONNECTIONS:-} ]] && megatron_requires_one_connection; then
        export CUDA_DEVICE_MAX_CONNECTIONS=1
    fi
}

launch "$@"
