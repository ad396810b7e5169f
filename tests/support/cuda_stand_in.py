"""A stand-in for the C functions under `torch.cuda` and `torch.accelerator`, with two devices that run nothing.

Torch's own Python code runs on top of it, and tensors stay on the CPU. `probe` tells where an op was launched.
"""

from dataclasses import dataclass, field

import torch
import torch._dynamo  # its import would take the stand-in for a CUDA build
from torch._subclasses import fake_tensor
from torch.utils.checkpoint import DefaultDeviceType

C = torch._C
CUDA = 1  # the number of the device type


@dataclass
class Machine:
    device: int = 0
    streams: dict = field(default_factory=lambda: {0: 0, 1: 0})
    capturing: bool = False
    made: int = 0
    log: list = field(default_factory=list)


machine = Machine()


def reset():
    vars(machine).update(vars(Machine()))


def where():
    return machine.device, machine.streams[machine.device]


@torch.library.custom_op("cuda_stand_in::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    machine.log.append(("launch", *where()))
    if x.isnan().any():
        raise ValueError("an op failed")
    return x.clone()


probe.register_fake(torch.empty_like)
probe.register_autograd(lambda ctx, grad: grad)


class Event:
    def record(self, stream):
        self.stream = stream.stream_id

    def wait(self, stream):
        machine.log.append(("wait", stream.stream_id, self.stream))


class Stream(torch.Stream):
    wait_stream, wait_event = torch.cuda.Stream.wait_stream, torch.cuda.Stream.wait_event
    record_event = torch.cuda.Stream.record_event

    def synchronize(self):
        pass


def new_stream(device=0):
    machine.made += 1
    return Stream(stream_id=machine.made, device_index=device, device_type=CUDA)


class Generator:
    """It has the habits of CUDA's. `reseeds` says that the next cuDNN RNN would draw a new seed for its dropout."""

    def __init__(self, index, shared=None):
        self.device = torch.device("cuda", index)
        self.shared, self.reseeds = shared or {"offset": 0, "uses": 0}, False

    def graphsafe_get_state(self):
        return Generator(self.device.index, self.shared)

    def manual_seed(self, seed):
        self.set_offset(0)

    def initial_seed(self):
        return 7

    def get_offset(self):
        if machine.capturing:
            raise RuntimeError("cannot be called during a capture")
        self.shared["uses"] += 1
        return self.shared["offset"]

    def set_offset(self, offset):
        self.get_offset()
        self.shared["offset"], self.reseeds = offset, True

    def get_state(self):
        return torch.tensor([self.get_offset()])

    def set_state(self, state):
        self.set_offset(int(state))


def _exchange_device(index):
    if index < 0:
        return -1
    previous, machine.device = machine.device, index
    return previous


def _accelerator_exchangeDevice(index):
    return _exchange_device(index)


def _accelerator_maybeExchangeDevice(index):
    return _exchange_device(index)


def _cuda_setDevice(index):
    _exchange_device(index)


def _cuda_setStream(stream_id, device_index, device_type):
    machine.device, machine.streams[device_index] = device_index, stream_id


class _CudaDeviceProperties:
    name, major, minor, multi_processor_count = "stand-in", 9, 0, 132


def install(monkeypatch):
    reset()
    functions = {
        "_cuda_getDevice": lambda: machine.device,
        "_cuda_getDeviceCount": lambda: 2,
        "_cuda_getCurrentStream": lambda index: (machine.streams[index], index, CUDA),
        "_cuda_getCurrentRawStream": lambda index: machine.streams[index],
        "_cuda_getDefaultStream": lambda index: (0, index, CUDA),
        "_cuda_synchronize": lambda: machine.log.append(("synchronize", machine.device)),
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_getDeviceIndex": lambda: machine.device,
        "_accelerator_getStream": torch.cuda.current_stream,
        "_accelerator_setStream": torch.cuda.set_stream,
    }
    setters = _accelerator_exchangeDevice, _accelerator_maybeExchangeDevice, _cuda_setDevice, _cuda_setStream
    for name, function in (functions | {setter.__name__: setter for setter in setters}).items():
        monkeypatch.setattr(C, name, function, raising=False)
    attributes = {
        "_initialized": True,
        "_cached_device_count": 2,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "_get_device_properties": lambda index: _CudaDeviceProperties(),
        "Stream": Stream,
        "default_generators": (Generator(0), Generator(1)),
    }
    for name, value in attributes.items():
        monkeypatch.setattr(torch.cuda, name, value, raising=False)
    monkeypatch.setattr(fake_tensor, "init_gpu_context", lambda device: None)
    monkeypatch.setattr(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    # Checkpoints would remember the first accelerator that they find.
    monkeypatch.setattr(DefaultDeviceType, "_default_device_type", "cuda")
    monkeypatch.setattr(torch.cuda.streams, "Event", Event)
    monkeypatch.setattr(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: machine.capturing)
