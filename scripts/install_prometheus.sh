#!/usr/bin/env bash
# Unpacks Debian's prometheus and promtool into .cache/prometheus, for the tests of the rules and the dashboard.
# Installing the package would start a service. Without the two programs those tests are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$PWD/.cache/prometheus
PATH=$PATH:$folder
command -v prometheus >/dev/null && command -v promtool >/dev/null && exit 0

if ! command -v apt-get >/dev/null; then
  echo "Not installed: prometheus. The tests that need it will be skipped." >&2
  exit 0
fi
is_listed() { [[ $(apt-cache show "$1" 2>/dev/null) ]]; }
is_listed prometheus || apt-get update -qq
packages=(prometheus)
# Newer releases of Debian have a package for each.
if is_listed promtool; then packages+=(promtool); fi

unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
cd "$unpacked"
apt-get download -qq "${packages[@]}"
for package in *.deb; do dpkg-deb --extract "$package" files; done
mkdir -p "$folder"
mv files/usr/bin/{prometheus,promtool} "$folder"
