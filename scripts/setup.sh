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
    "$python" -m pip install --quiet -r "$1" -e ".[report]"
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
    "$python" -m pip install --quiet --no-deps --ignore-requires-python --only-binary=:all: \
      --target "$folder.partial" "megatron-core==$version"
    mv "$folder.partial" "$folder"
  done
}
