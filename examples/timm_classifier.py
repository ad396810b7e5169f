"""Trains one of timm's image classifiers in an ordinary loop, and evaluates it.

    python examples/timm_classifier.py [NAME]

It needs timm. The model starts from random weights, and learns which of an image's three colours is the brightest.
"""

import sys

import timm
import torch
import torch.nn.functional as F

import jitcore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batch(size):
    labels = torch.randint(3, (size,), device=DEVICE)
    images = torch.randn(size, 3, 32, 32, device=DEVICE) + 0.5 * F.one_hot(labels, 3)[:, :, None, None]
    return images.contiguous(memory_format=torch.channels_last), labels


def main(name="resnet10t"):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, drop_path_rate=0.1).to(DEVICE, memory_format=torch.channels_last)
    model = jitcore.jit(model)  # the only line that differs from eager

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for _ in range(30):
        images, labels = batch(16)
        with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    model.eval()
    with torch.no_grad():
        correct = torch.cat([model(images).argmax(1) == labels for images, labels in map(batch, [16] * 4)])
    print(f"accuracy {correct.float().mean():.2f}")
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(jitcore.cache_info(model))


if __name__ == "__main__":
    main(*sys.argv[1:2])
