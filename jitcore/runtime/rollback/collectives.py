"""A collective cannot be taken back: the other ranks have gone on. So a second attempt is given the first's results."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import traits, wrapping
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Value, leaves, map_leaves


def _finished(leaf: Any) -> Any:
    """The caller will wait as well, and a second wait for a send or a receive would be for another message."""
    if isinstance(leaf, Tensor):
        _torch.wait_for(leaf)
    elif isinstance(leaf, torch.ScriptObject):
        torch.distributed.Work.unbox(leaf).wait()
        return _torch.finished_work()
    return leaf


class CollectiveLog(_torch.TorchDispatchMode):
    """The collectives of one call. Each attempt runs the same program on the same inputs, so it meets the same ones."""

    def __init__(self) -> None:
        super().__init__()
        self.done: list[tuple[Any, list[Tensor], Any]] = []  # each op, its tensors as it left them, and its result
        self.position = 0
        self.active = False

    def rewound(self) -> CollectiveLog:
        self.position = 0
        return self

    def start(self) -> None:
        self.rewound().active = True
        self.__enter__()

    def stop(self, *, unless_behind: bool = False) -> None:
        if self.active and not (unless_behind and self.position < len(self.done)):
            self.active = False
            self.__exit__(None, None, None)

    def while_behind(self, arguments: Any = None) -> AbstractContextManager[Any]:
        return self if self.position < len(self.done) else nullcontext()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(map(wrapping.is_wrapper, tensors)):
            return NotImplemented
        # Outside an attempt, the run is the call's last, and nothing has to be kept for another.
        if not traits.has(func, Trait.COLLECTIVE) or not (self.active or self.position < len(self.done)):
            return func(*args, **kwargs or {})
        changed = tensors if traits.has(func, Trait.WRITES) else []
        self.position += 1
        if self.position > len(self.done):
            result = map_leaves(_finished, func(*args, **kwargs or {}))
            self.done.append((func, [tensor.clone() for tensor in changed], _kept(result, tensors)))
            return result
        earlier, values, result = self.done[self.position - 1]
        if earlier is not func or [t.shape for t in changed] != [value.shape for value in values]:
            raise RuntimeError(f"a second attempt at a jitted call reached {func}, where the first had run {earlier}")
        for tensor, value in zip(changed, values):
            tensor.data.copy_(value)
        return map_leaves(lambda leaf: tensors[leaf.position] if type(leaf) is _Argument else _copy(leaf), result)


class _Argument:
    def __init__(self, position: int) -> None:
        self.position = position


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _kept(result: Any, tensors: list[Tensor]) -> Any:
    positions = {id(tensor): _Argument(position) for position, tensor in enumerate(tensors)}
    return map_leaves(lambda leaf: positions.get(id(leaf)) or _copy(leaf), result)


def past_last_check(collectives: CollectiveLog) -> None:
    collectives.stop(unless_behind=True)


def add_collective_log(trace: Trace, last_check: int) -> Trace | None:
    """The trace with an CollectiveLog as a further input, if a collective comes before the node at `last_check`."""
    if not any(map(traits.communicates, trace.nodes[: last_check + 1])):
        return None
    collectives = Value(trace.names.fresh("exchanges"))
    done = Node(Op(past_last_check.__name__, past_last_check, Kind.OPAQUE), (collectives,))
    nodes = [*trace.nodes[: last_check + 1], done, *trace.nodes[last_check + 1 :]]
    return replace(trace, inputs=(*trace.inputs, collectives), nodes=nodes)
