#!/usr/bin/env bash
# Runs the suite on each Python, with the oldest and the newest torch among them. Each environment takes about 6 GB.
# Arguments such as 3.12:2.10.0 choose other pairs.
set -euo pipefail
cd "$(dirname "$0")/.."
pairs=("$@")
[ $# -gt 0 ] || pairs=(3.11:2.14.1 3.12:2.10.0 3.13:2.13.0 3.14:2.13.0)

find_python() {
  local candidate
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python; do
    if "$candidate" -c '' 2>/dev/null; then echo "$candidate"; return; fi
  done
  local prefix="$PWD/.venv-python$1"
  if [ ! -x "$prefix/bin/python" ]; then
    command -v micromamba >/dev/null || { echo "Python $1 is needed: install it, or micromamba" >&2; return 1; }
    micromamba create -q -y -p "$prefix" -c conda-forge "python=$1" >&2
  fi
  echo "$prefix/bin/python"
}

for pair in "${pairs[@]}"; do
  venv=".venv-${pair/:/-torch}"
  if [ ! "$venv/ready" -nt pyproject.toml ]; then
    python=$(find_python "${pair%:*}")
    "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet "torch==${pair#*:}" "$(grep '^transformers' constraints.txt)" -e '.[dev]'
    touch "$venv/ready"
  fi
  echo "Python ${pair%:*}, torch ${pair#*:}"
  make --no-print-directory test RUN="$venv/bin/python"
done
echo "the suite passes on ${pairs[*]}"
