#!/usr/bin/env bash
# Sets everything up, then runs ruff, mypy, the import rules and the tests.
#   --quick   leave out the tests that launch processes
# Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

quick=false
pytest_arguments=()
for argument in "$@"; do
  case $argument in
    --quick) quick=true ;;
    *) pytest_arguments+=("$argument") ;;
  esac
done

install_environment scripts/requirements-test.txt
if $quick; then
  fetch_megatron 0.17.1
  pytest_arguments+=(-m "not slow")
else
  fetch_megatron 0.5.0 0.6.0 0.8.0 0.12.1 0.16.1 0.17.1 0.21.0
fi

"$python" -m ruff check .
"$python" -m ruff format --check --quiet .
"$python" -m mypy
.venv/bin/lint-imports
"$python" -m pytest -q -n 2 --dist worksteal ${pytest_arguments[@]+"${pytest_arguments[@]}"}
