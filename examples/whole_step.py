"""Trains a small transformer with the forward, the backward and the optimizer in one trace.

    python examples/whole_step.py

On a GPU the step is one CUDA graph. The model learns to reverse a sequence.
"""

import torch
import torch.nn.functional as F
from torch import nn

import jitcore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, LENGTH, WIDTH, STEPS = 16, 12, 64, 150


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, "gelu", batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens) + self.positions))


def main():
    torch.manual_seed(0)
    model = Reverser().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @jitcore.jit(cuda_graphs=True)
    def step(tokens):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = [step(torch.randint(TOKENS, (32, LENGTH), device=DEVICE)) for _ in range(STEPS)]
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(jitcore.cache_info(step))


if __name__ == "__main__":
    main()
