"""`python -m jitcore`."""

import os
import subprocess
import sys

import pytest
import torch

import jitcore
from jitcore.__main__ import main
from jitcore.executors import registry


class Halving(jitcore.Executor):
    def translate(self, kernel):
        return lambda *inputs: [torch.full(out.shape, 0.5) for out in kernel.region.outputs]


@pytest.mark.long
def test_the_report_says_which_executors_work(tmp_path):
    variables = {"JITCORE_CACHE_DIR": str(tmp_path), "CXX": "no-such-compiler", "TRITON_INTERPRET": "0"}
    environment = os.environ | variables | {"TRITON_API_TOKEN": "hidden"}
    done = subprocess.run(
        [sys.executable, "-m", "jitcore"], env=environment, capture_output=True, text=True, check=True
    )
    facts, _, executors = done.stdout.partition("executors on cpu:")
    assert all(fact in facts for fact in (torch.__version__, f"cache: {tmp_path}", "CXX=no-such-compiler"))
    assert "hidden" not in facts and "torch: works (default)" in executors
    assert "triton: unavailable" in executors and "TRITON_INTERPRET=1" in executors
    assert "cpp: unavailable" in executors and "no-such-compiler" in executors


def test_an_executor_is_really_tried(monkeypatch, capsys):
    monkeypatch.setattr(registry, "names", lambda: ["halving", "absent", "torch"])
    monkeypatch.setitem(registry._installed, "halving", Halving())
    main([])
    output = capsys.readouterr().out
    assert "halving: fails" in output and "the Halving kernel" in output and "torch: works" in output
    assert "absent: fails: ValueError: unknown executor" in output


def test_clearing_the_cache_leaves_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    (tmp_path / "cpp").mkdir()
    (tmp_path / "cpp" / "kernel.so").write_bytes(bytes(2**20))
    (tmp_path / "notes.txt").write_text("mine")
    main(["--clear-cache"])
    assert capsys.readouterr().out == f"removed 1.0 MiB from {tmp_path}\n"
    assert [file.name for file in tmp_path.rglob("*.*")] == ["notes.txt"]
    with pytest.raises(SystemExit):
        main(["--clean"])
    assert "--clear-cache" in capsys.readouterr().err
