# shellcheck shell=bash
# Shared by launch_cuda.sh and launch_ascend.sh. Each sets VISIBLE_DEVICES_VARIABLE, defines
# count_installed_devices and prepare_environment, and then calls launch. EXTRA_USAGE is optional.
# JOB holds the training script and its arguments.

usage() {
    cat <<EOF
usage: ${0##*/} SCRIPT [ARGS...]

Starts an unedited training script under torchrun, with mindspeed_perf on.
For several nodes, run the same command on each, with its own NODE_RANK.

  NPROC_PER_NODE  processes on this node (default: one per device, honouring $VISIBLE_DEVICES_VARIABLE)
  NNODES          number of nodes (default: 1)
  NODE_RANK       this node, from 0 (required for several nodes)
  MASTER_ADDR     address of node 0 (default: 127.0.0.1; required for several nodes)
  MASTER_PORT     a free port on node 0 (default: 29500)
  ML_VERSION      the MindSpeed-LLM release, such as 2.3.0 (default: auto, which detects it)
EOF
    if [[ -n ${EXTRA_USAGE:-} ]]; then echo "$EXTRA_USAGE"; fi
}

fail() {
    echo "${0##*/}: $*" >&2
    exit 2
}

# require_integer NAME LOWEST HIGHEST
require_integer() {
    local value=${!1}
    if ! [[ $value =~ ^(0|[1-9][0-9]{0,8})$ ]] || ((value < $2 || value > $3)); then
        fail "$1 is '$value'; it must be a whole number from $2 to $3"
    fi
}

has_flag() {
    local word
    for word in "${JOB[@]}"; do
        if [[ $word == "$1" || $word == "$1="* ]]; then return 0; fi
    done
    return 1
}

# As argparse reads it: `--flag value` or `--flag=value`, and the last one wins.
flag_value() {
    local word previous='' value=''
    for word in "${JOB[@]}"; do
        if [[ $previous == "$1" ]]; then value=$word; fi
        if [[ $word == "$1="* ]]; then value=${word#*=}; fi
        previous=$word
    done
    echo "$value"
}

uses_fsdp() {
    has_flag --use-torch-fsdp2 || has_flag --use-custom-fsdp || has_flag --use-megatron-fsdp
}

count_devices() {
    local device count=0 IFS=', '
    # Unset means every device, but set and empty means none.
    if [[ -z ${!VISIBLE_DEVICES_VARIABLE+set} ]]; then
        count_installed_devices
        return
    fi
    for device in ${!VISIBLE_DEVICES_VARIABLE}; do
        # A negative index hides itself and all that follow.
        if [[ $device == -* ]]; then break; fi
        count=$((count + 1))
    done
    echo "$count"
}

resolve_nodes() {
    : "${NNODES:=1}" "${MASTER_PORT:=29500}"
    require_integer NNODES 1 65535
    if ((NNODES > 1)); then
        # With the defaults every node would think that it is node 0, and wait for the others.
        [[ -n ${NODE_RANK:-} ]] || fail "NNODES is $NNODES, so set NODE_RANK to this node's number, from 0"
        [[ -n ${MASTER_ADDR:-} ]] || fail "NNODES is $NNODES, so set MASTER_ADDR to the address of node 0"
    fi
    : "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}"
    require_integer NODE_RANK 0 $((NNODES - 1))
    require_integer MASTER_PORT 1 65535
}

resolve_processes() {
    if [[ -z ${NPROC_PER_NODE:-} ]]; then
        NPROC_PER_NODE=$(count_devices)
        ((NPROC_PER_NODE > 0)) ||
            fail "found no device; check the driver and $VISIBLE_DEVICES_VARIABLE, or set NPROC_PER_NODE"
    fi
    require_integer NPROC_PER_NODE 1 1024
}

launch() {
    case ${1:-} in
        -h | --help) usage && exit 0 ;;
        '') usage >&2 && exit 2 ;;
    esac
    [[ -f $1 ]] || fail "cannot run '$1': no such file; the training script comes first"
    JOB=("$@")
    resolve_nodes
    resolve_processes
    prepare_environment
    command -v torchrun >/dev/null || fail "torchrun is not on PATH; activate the environment that has torch"

    # The package checks the label, against the Megatron that the job really imports.
    export ML_VERSION=${ML_VERSION:-auto}
    echo "${0##*/}: node $NODE_RANK of $NNODES, $NPROC_PER_NODE per node," \
        "master $MASTER_ADDR:$MASTER_PORT, ML_VERSION=$ML_VERSION," \
        "CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-(not set)}" >&2
    # exec, so that a scheduler's signals reach torchrun and its exit status is ours.
    exec torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$NPROC_PER_NODE" \
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -m mindspeed_perf run "$@"
}
