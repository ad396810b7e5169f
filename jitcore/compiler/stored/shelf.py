"""The place on disk of one source trace's compiled forward, and of each of its backwards."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jitcore.compiler.pipeline import Pipeline
from jitcore.compiler.stored import files, keys, pickling
from jitcore.executors.common import disk
from jitcore.ir.trace import Trace

log = logging.getLogger(__name__)


class Shelf:
    """Loads and stores the results of compiling one source trace. Nothing that goes wrong here is an error.

    The forward is stored under a key that describes the trace and all else that compiling reads. A backward fits only
    the very forward that it was compiled for, so its key has that forward's checksum.

    `own` are objects of this compilation that a stored trace refers to, such as its linker.
    """

    def __init__(self, source: Trace, pipeline: Pipeline, own: Sequence[Any], *, options: Any, is_used: bool) -> None:
        """Find the key of a trace. `options` are the further arguments of its compilation."""
        self._name, self._executors = source.name, pipeline.executors
        self._key: str | None = None  # None if the trace cannot be stored
        self._forward: str | None = None  # the checksum of the forward, once that has been loaded or stored
        describer = keys.Describer()
        if is_used and files.limit():
            with self._unless_impossible():
                compiler = keys.compiler_for(pipeline, source.devices())
                self._key = _key(compiler, describer(options), describer.source(source))
        self._shared = [pipeline, *own, *describer.borrowed]

    @contextmanager
    def _unless_impossible(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.info("%s is not kept on disk: %s", self._name, error)

    def load_forward(self) -> Any:
        """Return what `store_forward` was given for an equal trace, or None."""
        if not self._key or not (found := self._load(self._key, ())):
            return None
        (forward, draw_rules), checksum = found
        # These rules have been checked on another process's device.
        if any(self._executors.draw_rule(*question) != rule for question, rule in draw_rules.items()):
            return None
        self._forward = checksum
        return forward

    def store_forward(self, forward: Any) -> None:
        if self._key:
            self._forward = self._store(self._key, (forward, dict(self._executors.draw_rules)), ())

    def backward_key(self, pattern: Any) -> str | None:
        """Return the key of a backward that is compiled now for `pattern`, or None if that cannot be stored."""
        with self._unless_impossible():
            return self._forward and _key(self._forward, keys.Describer()(pattern))
        return None

    def load_backward(self, key: str, shared: Sequence[Any]) -> Any:
        """Return the backward under a key, or None. `shared` are the objects that it has in common with the forward."""
        found = self._load(key, shared)
        return found and found[0]

    def store_backward(self, key: str, shared: Sequence[Any], backward: Any) -> None:
        self._store(key, backward, shared)

    def _load(self, key: str, shared: Sequence[Any]) -> tuple[Any, str] | None:
        if not (found := files.read(key)):
            return None
        try:
            item = pickling.loads(found[0], [self, *self._shared, *shared])
        except Exception:
            log.debug("loading a trace of %s failed", self._name, exc_info=True)
            return None
        log.info("%s: loaded a compiled trace from disk", self._name)
        return item, found[1]

    def _store(self, key: str, item: Any, shared: Sequence[Any]) -> str | None:
        with self._unless_impossible():
            return files.write(key, pickling.dumps(item, [self, *self._shared, *shared]))
        return None


def _key(*descriptions: str) -> str:
    return disk.digest("\0".join((keys.process_state(), *descriptions)).encode(errors="surrogatepass"))
