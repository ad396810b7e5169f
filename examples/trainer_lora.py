"""Fine-tunes a Llama with LoRA under transformers' Trainer, and then generates with it.

    python examples/trainer_lora.py

It needs transformers, peft and accelerate. The model is small and has random weights, and it learns to count.
"""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import jitcore

TOKENS, LENGTH = 32, 16


def main():
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=TOKENS, initializer_range=0.1, eos_token_id=None, **sizes))
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    model = jitcore.jit(get_peft_model(llama, lora))  # the only line that differs from eager

    counting = [(start + torch.arange(LENGTH)) % TOKENS for start in range(TOKENS)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=60, learning_rate=5e-3, logging_steps=5, bf16=torch.cuda.is_available(), disable_tqdm=True
        )
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in counting])
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    prompt = torch.tensor([[3, 4, 5]], device=model.device)
    print("generated", model.eval().generate(prompt, max_new_tokens=12, do_sample=False)[0].tolist())
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(jitcore.cache_info(model))


if __name__ == "__main__":
    main()
