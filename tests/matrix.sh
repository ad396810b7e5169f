#!/usr/bin/env bash
# Runs the suite on each Python, with the oldest and the newest torch among them. Each environment takes about 6 GB.
# Arguments such as 3.12:2.10.0 choose other pairs.
set -euo pipefail
cd "$(dirname "$0")/.."
pairs=("$@")
[ $# -gt 0 ] || pairs=(3.11:2.14.1 3.12:2.10.0 3.13:2.13.0 3.14:2.13.0)

for pair in "${pairs[@]}"; do
  venv=".venv-${pair/:/-torch}"
  if [ ! "$venv/ready" -nt pyproject.toml ]; then
    python=$(tests/find_python.sh "${pair%:*}")
    "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet "torch==${pair#*:}" "$(grep '^transformers' constraints.txt)" -e '.[dev]'
    touch "$venv/ready"
  fi
  echo "Python ${pair%:*}, torch ${pair#*:}"
  make --no-print-directory test test-long RUN="$venv/bin/python"
done
echo "the suite passes on ${pairs[*]}"
