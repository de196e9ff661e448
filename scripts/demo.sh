#!/usr/bin/env bash
# Sets everything up and runs `mindspeed-perf demo` with the given arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
(
  cd "$root"
  source scripts/setup.sh
  install_environment scripts/requirements-demo.txt
  fetch_megatron 0.17.1
)
unset PYTHONDONTWRITEBYTECODE
PYTHONPATH=$root/.cache/megatron/0.17.1 exec "$root/.venv/bin/python" -m mindspeed_perf demo "$@"
