"""Trains a classifier with Lightning. Its steps are plain Python, and the network that they call is compiled.

    python examples/lightning_module.py

It needs lightning. The points are random, and the class of each is its largest coordinate.
"""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jitcore

CLASSES, WIDTH = 8, 128


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = [nn.GELU(), nn.LayerNorm(WIDTH), nn.Dropout(0.1)]
        self.net = nn.Sequential(nn.Linear(CLASSES, WIDTH), *hidden, nn.Linear(WIDTH, CLASSES))

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def points(count):
    x = torch.randn(count, CLASSES)
    return DataLoader(TensorDataset(x, x.argmax(1)), batch_size=64)


def main():
    lightning.seed_everything(0)
    model = jitcore.jit(Classifier())  # the only line that differs from eager

    train, held_out = points(2000), points(500)
    trainer = lightning.Trainer(devices=1, max_epochs=4, logger=False, enable_checkpointing=False)
    (before,) = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, train, held_out)
    print(f"loss {before['loss']:.3f} to {trainer.callback_metrics['loss']:.3f}")
    print(jitcore.cache_info(model))


if __name__ == "__main__":
    main()
