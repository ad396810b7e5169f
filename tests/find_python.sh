#!/usr/bin/env bash
# Prints the path of a Python such as 3.12. If there is none, micromamba installs one in the current folder.
set -euo pipefail
for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python; do
  if "$candidate" -c '' 2>/dev/null; then echo "$candidate"; exit; fi
done
prefix="$PWD/.venv-python$1"
if [ ! -x "$prefix/bin/python" ]; then
  command -v micromamba >/dev/null || { echo "Python $1 is needed: install it, or micromamba" >&2; exit 1; }
  micromamba create -q -y -p "$prefix" -c conda-forge "python=$1" >&2
fi
echo "$prefix/bin/python"
