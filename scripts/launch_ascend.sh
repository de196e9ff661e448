#!/usr/bin/env bash
# Launches a MindSpeed or MindSpeed-LLM script on Ascend NPUs, with mindspeed_perf on. --help lists the settings.
#
#   ML_VERSION=2.3.0 scripts/launch_ascend.sh pretrain_gpt.py --num-layers 24 ...
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/launch_ascend.sh posttrain_gpt.py ...
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/launch_common.sh"

VISIBLE_DEVICES_VARIABLE=ASCEND_RT_VISIBLE_DEVICES
DEFAULT_CANN_ENV=/usr/local/Ascend/ascend-toolkit/set_env.sh
EXTRA_USAGE="  CANN_ENV        CANN's set_env.sh (default: $DEFAULT_CANN_ENV, unless CANN is loaded)"

count_installed_devices() {
    compgen -G '/dev/davinci[0-9]*' | grep -c . || true
}

# Without CANN's libraries on the path, even `import torch` fails once torch_npu is installed.
load_cann() {
    if [[ -z ${CANN_ENV:-} && -n ${ASCEND_HOME_PATH:-} ]]; then return; fi
    local file=${CANN_ENV:-$DEFAULT_CANN_ENV}
    [[ -f $file ]] || fail "CANN is not loaded and '$file' does not exist; set CANN_ENV to its set_env.sh"
    # CANN's script is not written for strict mode.
    set +euo pipefail
    source "$file"
    set -euo pipefail
}

prepare_environment() {
    load_cann
    # The variable does nothing on an NPU, but Megatron demands 1 for many layouts, and refuses 1 with FSDP.
    if ! uses_fsdp; then export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}; fi
}

launch "$@"
