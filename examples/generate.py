"""Generates text with a pretrained model from the Hugging Face hub, on a GPU if there is one.

    python examples/generate.py "Why is the sky blue?" [--int8] [--model NAME]

The prompt is read in eager. Each further token is one call of a jitted step, which holds the model and the sampling.
On a GPU that step is one CUDA graph. It needs transformers, and torchao for `--int8`.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache, TextStreamer

import jitcore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
jit = jitcore.jit(cuda_graphs=True) if DEVICE == "cuda" else jitcore.jit(executors=["cpp"])


def load(name, int8):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE).eval()
    if int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return model, AutoTokenizer.from_pretrained(name)


def sample(logits, temperature, top_k=50, top_p=0.9):
    """Draw from the fewest of the `top_k` likeliest tokens whose probabilities add up to `top_p`."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best, tokens = (logits.float() / temperature).topk(top_k)
    probabilities = best.softmax(-1)
    kept = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return tokens.gather(-1, torch.multinomial(kept, 1))


def generate(model, prompt, count, temperature, jit=jit):
    """Yield `count` tokens that follow `prompt`, each as a tensor of shape [batch, 1]."""
    # A static cache keeps its sizes and its addresses, so one recording serves every token.
    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + count)

    @torch.no_grad()
    def step(tokens):
        return sample(model(tokens, past_key_values=cache, logits_to_keep=1).logits[:, -1], temperature)

    decode, tokens = jit(step), prompt
    for n in range(count):
        yield (tokens := decode(tokens) if n else step(tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--int8", action="store_true", help="quantize the weights with torchao")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.prompt or options.tokens < 1 or not options.temperature >= 0:
        parser.error("give a prompt, at least one token, and a temperature that is not negative")

    model, tokenizer = load(options.model, options.int8)
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).input_ids

    torch.manual_seed(options.seed)
    streamer, times = TextStreamer(tokenizer, skip_special_tokens=True), []
    for token in generate(model, prompt.to(DEVICE), options.tokens, options.temperature):
        if token.item() == tokenizer.eos_token_id:
            break
        streamer.put(token.cpu())
        times.append(time.perf_counter())
    streamer.end()
    if len(times := times[3:]) > 1:  # the first steps record, check the kernels and capture
        print(f"\n{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second on {DEVICE}")


if __name__ == "__main__":
    main()
