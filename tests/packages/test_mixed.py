"""Programs that mix real libraries with tensor code match eager, settle, and run nine tenths of their ops compiled."""

import io
import random
import sys
import warnings

import diffusers
import einops
import lightning
import numpy as np
import oracle
import pytest
import torch
import transformers
from torch import nn
from tqdm import tqdm

import jitcore

SETTLED_AFTER = 10


def compiled_share(call):
    """Return the share of the torch calls in `call()` that generated code makes.

    The profiler sees the outermost ATen ops, and a trace of calls opens a range around each generated function.
    """
    ranges = []

    def watch(frame, event, _):
        if frame.f_code.co_filename.startswith("<jitcore "):
            if event == "call":
                ranges.append(torch.profiler.record_function("generated").__enter__())
            elif event == "return":
                ranges.pop().__exit__(None, None, None)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sys.setprofile(watch)
        try:
            call()
        finally:
            sys.setprofile(None)
    ops = [event for event in profile.events() if event.name.startswith("aten::")]
    parents = [event.cpu_parent.name if event.cpu_parent else "" for event in ops]
    outermost = [parent for parent in parents if not parent.startswith("aten::")]
    return outermost.count("generated") / len(outermost)


def check(make, calls=20, settled_after=SETTLED_AFTER, least_share=0.9):
    """`make(jit)` returns the jitted object, a function for a call of it, and one that finishes a step."""
    counts, made = [], []

    def program(jit):
        f, call, finish = make(jit)
        made.append(call)
        for number in range(calls):
            yield finish(call(number))
            if jit is not unchanged:
                counts.append(jitcore.cache_info(f))

    def unchanged(fn):
        return fn

    expected, got = oracle.observe(program, unchanged), oracle.observe(program, jitcore.jit)
    for step, pair in enumerate(zip(expected, got, strict=True)):
        oracle.assert_same(*pair, f"call {step}")
    assert counts[-1].misses == counts[settled_after - 1].misses and not counts[-1].fallbacks, counts
    for _ in range(3):  # a profiler causes a recording of its own
        share = compiled_share(lambda: made[-1](calls - 1))
    assert share >= least_share


def test_a_lightning_step_that_logs():
    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(m for _ in range(48) for m in (nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))))

        def training_step(self, batch, index):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            seen.append((outputs["loss"], dict(trainer.callback_metrics)))
            if index == 23 and trainer.current_epoch == 1:
                for _ in range(3):
                    module._current_fx_name = "training_step"
                    share = compiled_share(lambda: module.training_step(batch, index))
                shares.append(share)
            elif trainer.current_epoch == 0 and not isinstance(module.training_step, type(self.setup)):
                counts.append(jitcore.cache_info(module.training_step))

    def program(jit):
        module = Regression()
        module.training_step = jit(module.training_step)
        data = torch.utils.data.DataLoader([(torch.randn(8), torch.randn(8)) for _ in range(96)], 4)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        seen.clear()
        lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[Watch()], **quiet).fit(module, data)
        yield seen, list(module.parameters())

    seen, counts, shares = [], [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        oracle.assert_same(oracle.observe(program, lambda fn: fn)[0], oracle.observe(program, jitcore.jit)[0])
    assert counts[-1].misses == counts[SETTLED_AFTER - 1].misses and not counts[-1].fallbacks
    assert shares[0] == 0 and shares[1] >= 0.9


def test_an_einops_model_over_ten_batch_sizes():
    def make(jit):
        project = nn.Linear(8, 24)

        def attend(x):
            q, k, v = einops.rearrange(project(x), "b n (three h d) -> three b h n d", three=3, h=2)
            weights = einops.einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
            return einops.reduce(einops.rearrange(weights @ v, "b h n d -> b n (h d)"), "b n d -> b d", "mean")

        f = jit(attend)
        return f, lambda number: f(torch.randn(2 + number % 10, 5, 8)), lambda out: out

    check(make, settled_after=4)


def test_a_diffusers_sampling_loop_under_tqdm():
    def make(jit):
        blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
        unet = diffusers.UNet2DModel(
            8, 1, 1, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks
        )
        scheduler = diffusers.DDPMScheduler()

        @torch.no_grad()
        def sample(x):
            scheduler.set_timesteps(4)
            for t in tqdm(scheduler.timesteps, file=io.StringIO()):
                x = scheduler.step(unet(x, t).sample, t, x).prev_sample
            return x

        f = jit(sample)
        return f, lambda _: f(torch.randn(1, 1, 8, 8)), lambda out: out

    check(make)


def test_wav2vec2_in_training():
    def make(jit):
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 12}
        convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8}
        config = transformers.Wav2Vec2Config(
            num_hidden_layers=6, mask_time_prob=0.2, mask_time_length=3, **sizes, **convolutions
        )
        model = transformers.Wav2Vec2ForCTC(config).train()
        f = jit(model)

        def finish(out):
            model.zero_grad()
            out.loss.backward()
            return out.loss, [parameter.grad for parameter in model.parameters()], np.random.rand(), random.random()

        return f, lambda _: f(torch.randn(2, 400), labels=torch.randint(1, 12, (2, 5))), finish

    check(make, calls=40)


@pytest.mark.parametrize("training", [False, True])
def test_mixtral_with_eager_experts_on_eight_tokens(training):
    def make(jit):
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
        config = transformers.MixtralConfig(num_hidden_layers=2, vocab_size=50, experts_implementation="eager", **sizes)
        f = jit(transformers.MixtralForCausalLM(config))

        def call(_):
            with torch.set_grad_enabled(training):
                return f(torch.randint(0, 50, (1, 8)), use_cache=False).logits

        return f, call, lambda out: out

    check(make, calls=160, settled_after=100, least_share=0.5)
