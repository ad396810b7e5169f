"""Each example runs compiled code, and prints the figures that it prints in eager."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import in_a_process

ROOT = Path(__file__).parents[2]
NUMBER = r"\d+\.\d+"


def output_of(name, **variables):
    with mock.patch.dict(os.environ, variables), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()
    return output.getvalue()


def compiled_output_of(name):
    output = output_of(name)
    counts = re.findall(r"CacheInfo\(hits=(\d+), misses=(\d+), fallbacks=(\d+)\)", output)
    assert counts and all(int(hits) >= 2 * int(misses) > 0 == int(fallbacks) for hits, misses, fallbacks in counts)
    return output


def trains_as_in_eager(name):
    outputs = compiled_output_of(name), output_of(name, JITCORE_DISABLE="1")
    got, expected = ([*map(float, re.search(f"loss ({NUMBER}) to ({NUMBER})", each).groups())] for each in outputs)
    assert got == pytest.approx(expected, abs=0.005) and got[1] < got[0] / 4
    return outputs[0]


@pytest.mark.parametrize("name", ["whole_step", "lightning_module"])
def test_an_example_trains(name):
    trains_as_in_eager(name)


def test_trainer_with_lora_learns_to_count():
    assert f"generated {[*range(3, 18)]}" in trains_as_in_eager("trainer_lora")


def test_the_diffusers_pipeline_gives_eagers_images():
    assert float(re.search(f"from eager ({NUMBER})", compiled_output_of("diffusers_pipeline"))[1]) < 1e-3


def train_the_timm_classifier():
    if not torch.version.cuda:  # torchvision's library does not load beside a CPU build of torch, but it needs these
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    trains_as_in_eager("timm_classifier")


def test_the_timm_classifier_trains(monkeypatch):
    # It has a process of its own, because the other packages would import torchvision if they found it.
    monkeypatch.setattr(sys, "path", [str(ROOT / ".venv-models"), *sys.path])
    in_a_process("test_examples", "train_the_timm_classifier()")
