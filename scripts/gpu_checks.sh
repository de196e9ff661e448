#!/usr/bin/env bash
# Runs the checks and the benchmarks that need a GPU, within 8 minutes and most important results first.
# It installs nothing and uses no network.
#
#   [PYTHON=...] [MEGATRON=FOLDER] scripts/gpu_checks.sh [--cpu] [--seconds N] [--rounds N] [--steps N]
#
# PYTHON    default: .venv/bin/python, else python3. It needs torch, wrapt, psutil, and what Megatron imports
# MEGATRON  the folder that holds megatron/, 0.17.1 or later; default: .cache/megatron/0.17.1, else Python's own
# --cpu     exercises the logic in CPU mode and on a simulated device, and judges no target
# --seconds the time budget; what does not fit is shortened or skipped, and named
#
# One GPU is used, and for a moment filled: pick an idle one with CUDA_VISIBLE_DEVICES.
# Exit status: 0 if all is well, 1 if a check failed or a target was missed, 2 if something could not run.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

for word in "$@"; do
  case $word in
    -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "$0" && exit ;;
  esac
done

stop() {
  echo "gpu_checks: $1" >&2
  exit 2
}

python=${PYTHON:-$root/.venv/bin/python}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3
command -v "$python" >/dev/null || stop "there is no $python; set PYTHON to one that has torch"
megatron=${MEGATRON:-$root/.cache/megatron/0.17.1}
if [[ -d $megatron/megatron ]]; then
  PYTHONPATH=$(cd "$megatron" && pwd)${PYTHONPATH:+:$PYTHONPATH}
elif [[ -n ${MEGATRON:-} ]]; then
  stop "MEGATRON=$MEGATRON holds no megatron/ folder"
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# Without cached bytecode, every job would compile Megatron again.
unset PYTHONDONTWRITEBYTECODE

# It imports neither torch nor Megatron, so it takes none of the budget.
"$python" - <<'PYTHON' || exit 2
import importlib.util
import sys

needed = ("torch", "wrapt", "psutil", "numpy", "packaging", "yaml", "tensorboard")
missing = [name for name in needed if importlib.util.find_spec(name) is None]
if missing:
    sys.exit(f"gpu_checks: {sys.executable} lacks {', '.join(missing)}; install that, or set PYTHON")

from mindspeed_perf.stacks import releases

found = releases.installed()
if found is None or not found.has_module("megatron.training.argument_utils"):
    sys.exit("gpu_checks: Megatron 0.17.1 or later is missing; set MEGATRON, or let scripts/demo.sh fetch it")
PYTHON

exec "$python" "$root/benchmarks/accelerator.py" "$@"
