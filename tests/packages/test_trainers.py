"""A jitted module in the hands of peft, Trainer, accelerate and Lightning gives eager's results, and runs compiled."""

import warnings

import accelerate
import lightning
import oracle
import peft
import pytest
import torch
import torchmetrics
import transformers
from torch import nn

import jitcore


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, eos_token_id=None, **sizes))


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_a_peft_model_generates_and_switches_its_adapter(tmp_path):
    def program(jit):
        model, prompt = jit(with_lora(llama()).eval()), torch.randint(20, (2, 3))
        options = {"max_new_tokens": 8, "do_sample": True, "output_logits": True, "return_dict_in_generate": True}
        yield model.generate(prompt, **options).logits
        with model.disable_adapter():
            yield model.generate(prompt, **options).logits
        model.save_pretrained(tmp_path)
        yield peft.load_peft_weights(tmp_path, "cpu")
        yield model.merge_and_unload()(prompt).logits

    oracle.check(program)


def test_check_takes_a_peft_model():
    model, ids = jitcore.jit(with_lora(llama()).train()), torch.randint(20, (2, 5))
    assert "its gradients" in str(verdict := jitcore.check(model, ids, labels=ids)) and verdict, verdict
    assert (verdict := jitcore.check(model.generate, ids, max_new_tokens=3, do_sample=True)), verdict


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model])
def test_trainer_trains_evaluates_saves_and_resumes(adapt, tmp_path):
    def program(jit):
        data = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in torch.randint(20, (16, 6))]
        schedule = {"max_steps": 6, "save_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, bf16=True, gradient_checkpointing=True, disable_tqdm=True, **schedule
        )
        trainer = transformers.Trainer(jit(adapt(llama())), arguments, train_dataset=data, eval_dataset=data)
        yield trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        yield trainer.train(str(tmp_path / "checkpoint-3")).training_loss, trainer.model.state_dict()

    oracle.check(program)


def test_accelerate_prepares_and_unwraps_a_jitted_model():
    def program(jit):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = jit(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(4):
            accelerator.backward((out := model(torch.randn(3, 4))).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            yield out
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        yield [model(torch.randn(3, 4)) for _ in range(2)], accelerator.get_state_dict(model)

    oracle.check(program)


class Classifier(lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.net(x).softmax(-1)

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        return nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_fits_predicts_and_saves(precision, tmp_path):
    def program(jit):
        model, x = jit(Classifier(6)), torch.randn(96, 4)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, precision=precision, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(list(zip(x, x[:, :3].argmax(1))), 8))
        yield dict(trainer.callback_metrics), trainer.predict(model, torch.utils.data.DataLoader(x, 32))
        trainer.save_checkpoint(tmp_path / "model.ckpt")
        yield Classifier.load_from_checkpoint(tmp_path / "model.ckpt").state_dict()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        (model,) = oracle.check(program)
    assert "Classifier.net" in jitcore.explain(model) and jitcore.cache_info(model).misses <= 6
