#!/usr/bin/env bash
# Installs the last commit as a wheel and then from git, in a clean environment outside the checkout, and uses it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"
"${PYTHON:-python3}" -m venv venv
git clone --quiet "$root" clone
venv/bin/pip wheel --quiet --no-deps ./clone

for source in "$work"/jitcore-*.whl "git+file://$root"; do
  venv/bin/pip install --quiet -c "$root/constraints.txt" "$source"
  venv/bin/python - <<'PYTHON'
import importlib.metadata

import torch

files = importlib.metadata.files("jitcore")
assert {file.parts[0] for file in files if not file.parts[0].endswith(".dist-info")} == {"jitcore"}
assert {"py.typed", "memory.cpp", "LICENSE"} <= {file.name for file in files}
f, x = torch.compile(lambda x: x.sin() + 1, backend="jitcore"), torch.randn(3)
assert all(torch.equal(f(x), x.sin() + 1) for _ in range(2))

import jitcore

assert jitcore.cache_info(f) == (1, 1, 0) and "aten.sin" in str(jitcore.report(f))
assert jitcore.plan(jitcore.jit(torch.sin, executors=["triton"]), x).forward[0].executor == "triton"
PYTHON
  venv/bin/python -m jitcore | grep "torch: works"
  venv/bin/pip uninstall --quiet --yes jitcore
done
echo "a wheel and an install from git both work"
