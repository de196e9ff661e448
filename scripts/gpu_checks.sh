#!/usr/bin/env bash
# Runs the tests and the benchmarks that need a GPU. It installs nothing and uses no network.
#
#   [PYTHON=...] [MEGATRON=FOLDER] scripts/gpu_checks.sh [--cpu] [--rounds N] [--steps N]
#
# PYTHON    default: .venv/bin/python, else python3
# MEGATRON  the folder that holds megatron/, 0.17.1 or later; default: .cache/megatron/0.17.1, else Python's own
# --cpu     exercises the logic in CPU mode and on a simulated device, and judges no target
#
# One GPU is used, and for a moment filled: pick an idle one with CUDA_VISIBLE_DEVICES.
# Exit status: 0 if all is well, 1 if a test failed or a target was missed, 2 if something could not run.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

cpu=
for word in "$@"; do
  case $word in
    --cpu) cpu=1 ;;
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

hardware=$("$python" - "$cpu" <<'PYTHON' | tail -n 1
import importlib.util
import sys

needed = ("torch", "wrapt", "numpy", "pytest", "psutil")
missing = [name for name in needed if importlib.util.find_spec(name) is None]
if missing:
    sys.exit(f"gpu_checks: {sys.executable} lacks {', '.join(missing)}; install that, or set PYTHON")

from mindspeed_perf import device
from mindspeed_perf.adapter import releases

found = releases.installed()
if found is None or not found.has_module("megatron.training.argument_utils"):
    sys.exit("gpu_checks: Megatron 0.17.1 or later is missing; set MEGATRON, or let scripts/demo.sh fetch it")
if sys.argv[1]:
    print("simulated devices, not a GPU")
elif device.current().kind == "cuda":
    print(device.current().name(0))
else:
    sys.exit("gpu_checks: torch finds no CUDA GPU; to exercise the logic without one, pass --cpu")
PYTHON
) || exit 2

selection="not simulated"
[[ -z $cpu ]] || selection=simulated
status=0
"$python" -m pytest -q -p no:cacheprovider -k "$selection" "$root/tests/test_device_contract.py" 2>&1 |
  while IFS= read -r line; do echo "[$hardware] $line"; done || status=1
"$python" "$root/benchmarks/accelerator.py" "$@" || status=$?
exit $status
