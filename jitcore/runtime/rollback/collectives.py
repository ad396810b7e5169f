"""Logs the collectives of a run, and replays their results to the next attempt at the same call.

A collective cannot be undone or repeated, since the other ranks have gone on.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import traits, wrapping
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Value, leaves, map_leaves


class _Record(NamedTuple):
    """One collective that has run."""

    op: Any
    written: list[Tensor]  # copies of the tensors that it wrote, made afterwards
    result: Any  # with an `_Argument` for each tensor that was an argument, and a copy of each other tensor


class _Argument:
    """Stands in a logged result for the tensor argument at `position`."""

    def __init__(self, position: int) -> None:
        self.position = position


class CollectiveLog(_torch.TorchDispatchMode):
    """The collectives of one call, and the dispatch mode that logs and replays them.

    Each attempt runs the same program on the same inputs, so it meets the same collectives in the same order.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: list[_Record] = []
        self._position = 0  # how many collectives the current attempt has met
        self._is_logging = False

    def rewind(self) -> CollectiveLog:
        """Prepare for a new attempt, and return this log."""
        self._position = 0
        return self

    def start(self) -> None:
        """Begin an attempt that may fail. It is given the logged results, and its further collectives are logged."""
        self.rewind()._is_logging = True
        self.__enter__()

    def stop(self, *, unless_replaying: bool = False) -> None:
        """Leave the mode that `start` entered. With `unless_replaying`, stay if there are results left to replay."""
        if self._is_logging and not (unless_replaying and self._position < len(self._records)):
            self._is_logging = False
            self.__exit__(None, None, None)

    def replaying(self, arguments: Any = None) -> AbstractContextManager[Any]:
        """Return a context that replays the remaining results and logs nothing, for the last attempt at a call.

        The recorder passes the `arguments` of each op that it runs in this context. They are not needed.
        """
        return self if self._position < len(self._records) else nullcontext()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(map(wrapping.is_wrapper, tensors)):
            return NotImplemented  # the wrapper runs first, and its ops on plain tensors come back here
        is_replaying = self._position < len(self._records)
        if not traits.has(func, Trait.COLLECTIVE) or not (is_replaying or self._is_logging):
            return func(*args, **kwargs or {})
        written = tensors if traits.has(func, Trait.WRITES) else []
        self._position += 1
        if is_replaying:
            return _replay(self._records[self._position - 1], func, tensors, written)
        result = map_leaves(_wait, func(*args, **kwargs or {}))
        self._records.append(_Record(func, [tensor.clone() for tensor in written], _copy_result(result, tensors)))
        return result


def _wait(leaf: Any) -> Any:
    """Wait for one part of a collective's result, and return what the program should get in its place."""
    if isinstance(leaf, Tensor):
        _torch.wait_for(leaf)
    elif isinstance(leaf, torch.ScriptObject):
        torch.distributed.Work.unbox(leaf).wait()
        # The program will wait as well, and a second wait for a send or a receive would be for another message.
        return _torch.finished_work()
    return leaf


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _copy_result(result: Any, arguments: list[Tensor]) -> Any:
    """Return a collective's result in the form that a `_Record` keeps."""
    stand_ins = {id(tensor): _Argument(position) for position, tensor in enumerate(arguments)}
    return map_leaves(lambda leaf: stand_ins.get(id(leaf)) or _copy(leaf), result)


def _replay(record: _Record, op: Any, arguments: list[Tensor], written: list[Tensor]) -> Any:
    """Fill the tensors that a call of `op` writes with the logged values, and return the logged result."""
    if record.op is not op or [tensor.shape for tensor in written] != [value.shape for value in record.written]:
        raise RuntimeError(f"a second attempt at a jitted call reached {op}, where the first had run {record.op}")
    for tensor, value in zip(written, record.written):
        tensor.data.copy_(value)
    return map_leaves(lambda leaf: arguments[leaf.position] if type(leaf) is _Argument else _copy(leaf), record.result)


def past_last_check(collectives: CollectiveLog) -> None:
    """Stop logging, since the run can no longer fail in a way that starts another attempt."""
    collectives.stop(unless_replaying=True)


def add_collective_log(trace: Trace, logged: int) -> Trace:
    """Return the trace with a CollectiveLog as a further input, which it stops after its first `logged` nodes."""
    collectives = Value(trace.names.fresh("collectives"))
    stop = Node(Op(past_last_check.__name__, past_last_check, Kind.OPAQUE), (collectives,))
    nodes = [*trace.nodes[:logged], stop, *trace.nodes[logged:]]
    return replace(trace, inputs=(*trace.inputs, collectives), nodes=nodes)
