# Sourced by demo.sh and test.sh, from the repository root. Everything lands in .venv and .cache.

# Without cached bytecode, every launch would compile Megatron again.
unset PYTHONDONTWRITEBYTECODE
python=$PWD/.venv/bin/python

# install_environment REQUIREMENTS_FILE
install_environment() {
  local stamp wanted
  stamp=.venv/installed-$(basename "$1")
  wanted=$(cat pyproject.toml scripts/requirements-*.txt | cksum)
  [ -x "$python" ] || "${PYTHON:-python3}" -m venv .venv
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing $1 into .venv (a few minutes, once)"
    # Compiling every module takes as long as the rest of the install, and few of them are ever imported.
    "$python" -m pip install --quiet --no-compile -r "$1" -e ".[report]"
    echo "$wanted" >"$stamp"
  fi
}

# fetch_megatron VERSION...  Each wheel gets a folder of its own, to be put on PYTHONPATH.
fetch_megatron() {
  local version folder
  for version in "$@"; do
    folder=.cache/megatron/$version
    [ -d "$folder/megatron" ] && continue
    echo "Fetching megatron-core $version"
    rm -rf "$folder" "$folder.partial"
    # The newest wheels declare Python 3.12, and also come built for 3.11.
    "$python" -m pip install --quiet --no-compile --no-deps --ignore-requires-python --only-binary=:all: \
      --target "$folder.partial" "megatron-core==$version"
    mv "$folder.partial" "$folder"
  done
}

# fetch_torch_npu VERSION:PYTHON...  The tests parse these wheels. Installed, one would break `import torch`.
fetch_torch_npu() {
  local release folder
  for release in "$@"; do
    folder=.cache/torch_npu/${release%:*}
    compgen -G "$folder/*.whl" >/dev/null && continue
    echo "Fetching torch-npu ${release%:*}"
    rm -rf "$folder" "$folder.partial"
    "$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version "${release#*:}" \
      --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
      --dest "$folder.partial" "torch-npu==${release%:*}"
    mv "$folder.partial" "$folder"
  done
}

# install_python VERSION PACKAGE...  An environment in .cache/python, with a CPU build of torch.
install_python() {
  local folder=$PWD/.cache/python/$1 wanted
  wanted=$({ echo "$@"; cat pyproject.toml scripts/requirements-pythons.txt; } | cksum)
  [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && return
  if ! command -v micromamba >/dev/null; then
    echo "--all-pythons needs micromamba on PATH, to build Python $1 with torch from conda-forge." >&2
    exit 2
  fi
  echo "Installing Python $1 into .cache/python (a few minutes, once)"
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    "python=$1" pip "${@:2}"
  "$folder/bin/python" -m pip install --quiet -r scripts/requirements-pythons.txt -e ".[report]"
  echo "$wanted" >"$folder/installed"
}
