#!/usr/bin/env bash
# Sets everything up, then runs ruff, mypy, the import rules and the tests.
#   --quick         leave out the tests that launch processes, and those on the simulated CUDA device
#   --all-pythons   also test on Python 3.8 with torch 2.1, and on Python 3.12; needs micromamba
# Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

quick=false
all_pythons=false
pytest_arguments=()
for argument in "$@"; do
  case $argument in
    --quick) quick=true ;;
    --all-pythons) all_pythons=true ;;
    *) pytest_arguments+=("$argument") ;;
  esac
done

if $quick && $all_pythons; then
  echo "--quick leaves out the tests that --all-pythons asks for; choose one." >&2
  exit 2
fi

if $all_pythons; then
  install_python 3.8 "pytorch-cpu=2.1"
  install_python 3.12 pytorch-cpu
  export TEST_ALL_PYTHONS=1
fi

fetch_wheels() {
  if $quick; then
    fetch_megatron 0.17.1
  else
    fetch_megatron 0.5.0 0.6.0 0.8.0 0.12.1 0.16.1 0.17.1 0.21.0
    fetch_torch_npu 2.1.0:3.8 2.1.0.post6:3.8 2.1.0.post10:3.8 2.1.0.post17:3.8 2.14.0:3.11
  fi
}

if $quick; then
  # The simulated NPU also answers as CUDA, so one of the two devices will do.
  pytest_arguments=(-m "not slow" -k "not cuda" ${pytest_arguments[@]+"${pytest_arguments[@]}"})
fi

install_environment scripts/requirements-test.txt
# The linters use one core, and need none of these wheels.
fetch_wheels &
fetching=$!
trap wait EXIT
"$python" -m ruff check .
"$python" -m ruff format --check --quiet .
"$python" -m mypy
.venv/bin/lint-imports
wait "$fetching"
"$python" -m pytest -q -n 2 --dist worksteal ${pytest_arguments[@]+"${pytest_arguments[@]}"}
