"""Eager's random CUDA kernels on the CPU, written thread by thread as the device runs them.

It shares nothing with `jitcore.ir.philox`: each thread has a cuRAND state and walks through the tensor in a loop.
"""

import numpy as np
import torch

from jitcore import _torch
from jitcore.ir import philox
from jitcore.kernel import eager_draws, machines

BLOCK = 256
SMALL_GPU = machines.H100._replace(name="stand-in", processors=3, threads=512)


def philox4x32(counter, key):
    """Return the four words for a counter of four words and a key of two."""
    x, key = [np.asarray(word, np.uint64) for word in counter], list(key)
    for _ in range(10):
        (high0, low0), (high2, low2) = divmod(x[0] * 0xD2511F53, 1 << 32), divmod(x[2] * 0xCD9E8D57, 1 << 32)
        x = [high2 ^ x[1] ^ key[0], low2, high0 ^ x[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % (1 << 32), (key[1] + 0xBB67AE85) % (1 << 32)]
    return x


class Grid:
    """The threads of one launch, each with the state that `curand_init(seed, thread, offset)` gives it."""

    def __init__(self, machine, numel, generator, per_step):
        blocks = min(-(-numel // BLOCK), machine.processors * (machine.threads // BLOCK))
        self.threads = np.arange(blocks * BLOCK)
        self.seed, offset = generator.initial_seed(), generator.get_offset()
        self.counter = offset // 4
        generator.advance(((numel - 1) // (len(self.threads) * per_step) + 1) * per_step)
        self.numbers = np.zeros(numel, np.float32)

    def uniform4(self):
        counter = [np.full(len(self.threads), word) for word in divmod(self.counter, 1 << 32)[::-1]]
        words = philox4x32([*counter, self.threads, self.threads * 0], divmod(self.seed, 1 << 32)[::-1])
        self.counter += 1
        return [word.astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33) for word in words]

    def give(self, elements, numbers):
        inside = elements < len(self.numbers)
        self.numbers[elements[inside]] = numbers[inside]

    def run_unrolled(self):
        width = len(self.threads)
        for start in range(0, len(self.numbers), 4 * width):
            for n, numbers in enumerate(self.uniform4()):
                self.give(start + self.threads + n * width, numbers)
        return self.numbers

    def run_vectorised(self, vector, keeps_spare_words):
        spare = []
        for start in range(0, len(self.numbers), vector * len(self.threads)):
            while len(spare) < vector:
                spare += self.uniform4()
            for n in range(vector):
                self.give(start + self.threads * vector + n, spare.pop(0))
            spare = spare if keeps_spare_words else []
        return self.numbers


class Generator(torch.Generator):
    """It has the habits of CUDA's. The default one keeps its offset in the seed of the CPU's, so that both rewind."""

    own = None  # the seed and the offset of a clone

    def _state(self):
        offset, seed = divmod(torch.initial_seed(), 1 << 16)
        return self.own or (seed ^ 0xF00DFACE87650000, offset)

    def clone_state(self):
        self.clone = clone = Generator()
        clone.own = self._state()
        return clone

    def manual_seed(self, seed):
        self.own = seed, 0
        return self

    def initial_seed(self):
        return self._state()[0]

    def get_offset(self):
        return self._state()[1]

    def advance(self, count):
        seed, offset = self._state()
        if self.own:
            self.own = seed, offset + count
        else:
            torch.default_generator.manual_seed(offset + count << 16 | seed & 0xFFFF)

    def set_offset(self, offset):
        if _torch.is_capturing():
            raise RuntimeError("cannot be called during a capture")
        assert offset % 4 == 0
        self.advance(offset - self.get_offset())
        return self


def is_dense(x):
    return x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride(dim))).is_contiguous()


class Kernels:
    """Replaces the CPU's random kernels. With `is_newer`, dropout follows the rule of later versions of torch."""

    def __init__(self, machine=SMALL_GPU, is_newer=False):
        self.machine, self.is_newer, self.generator = machine, is_newer, Generator()

    def vector(self, x):
        vector = 16 // x.itemsize if is_dense(x) else 1
        while x.data_ptr() % (vector * x.itemsize) or x.numel() % vector:
            vector //= 2
        return vector

    def _chosen(self, generator):
        # The dispatcher hands a kernel a new object for the generator, without the attributes of ours.
        assert generator is None or generator._cdata == self.generator.clone._cdata
        return self.generator if generator is None else self.generator.clone

    def per_step(self, vector):
        return max(vector, 4) if self.is_newer else 4

    def dropout(self, x, kept, generator):
        vector = self.vector(x)
        grid = Grid(self.machine, x.numel(), self._chosen(generator), self.per_step(vector))
        out, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
        if vector == 1:
            numbers = torch.from_numpy(grid.run_unrolled()).view(x.shape)
        else:
            numbers = torch.from_numpy(grid.run_vectorised(vector, self.is_newer)).as_strided(x.shape, x.stride())
        kept = torch.tensor(kept, dtype=torch.promote_types(x.dtype, torch.float32))
        mask.copy_(numbers.to(kept.dtype) < kept)
        return out.copy_(x.to(kept.dtype) * mask * (1 / kept.double()).to(kept.dtype)), mask

    def _fill(self, x, generator):
        numbers = torch.from_numpy(Grid(self.machine, x.numel(), self._chosen(generator), 4).run_unrolled())
        return numbers.as_strided(x.shape, torch.empty_like(x).stride())

    def uniform_(self, x, low=0, high=1, generator=None):
        numbers = (self._fill(x, generator) * (high - low) + low).to(x.dtype)
        return x.copy_(numbers.masked_fill(numbers == high, low))

    def bernoulli_(self, x, p=0.5, generator=None):
        return x.copy_(self._fill(x, generator) < p)

    def install(self, monkeypatch, library):
        library.impl("native_dropout", lambda x, p, train: self.dropout(x, 1 - p, None), "CPU")
        library.impl("_fused_dropout", lambda x, kept, generator=None: self.dropout(x, kept, generator), "CPU")
        library.impl("uniform_", self.uniform_, "CPU")
        library.impl("bernoulli_.float", self.bernoulli_, "CPU")
        monkeypatch.setattr(philox, "default_generator", lambda device: self.generator)
        monkeypatch.setattr(machines, "of_device", lambda device: self.machine)
        monkeypatch.setattr(eager_draws, "_checked", eager_draws.cache(eager_draws._checked.__wrapped__))
