"""Saves all the state that can be reached from some objects, so as to compare it and to put it back in place."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.frontend import effects, kinds, origins
from jitcore.interpreter import MISSING
from jitcore.ir.checks import memory_of
from jitcore.runtime import rng
from jitcore.runtime.function import JittedFunction
from jitcore.runtime.rollback.dry_run import Metadata

Children = Iterator[tuple[str, Any]]  # each object that another refers to, after the text that extends the path to it
_CELL = vars(types.CellType)["cell_contents"]
# Other objects of the standard library, such as loggers, files and queues, belong to the process and not to the call.
_PLAIN_OBJECTS = ("SimpleNamespace", "Namespace", "partial", "method", "staticmethod", "classmethod")


class SeenTensor(NamedTuple):
    """A tensor as it was at one moment."""

    facts: dict[str, Any]  # its dtype, shape and the like, by name
    values: Tensor  # a copy on the CPU


def see(tensor: Tensor) -> SeenTensor:
    """Return the facts and a copy of the values of a plain tensor. The copy has the same strides."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    facts = {"dtype": tensor.dtype, "device": tensor.device, "shape": shape, "requires_grad": tensor.requires_grad}
    facts["strides"] = tuple(stride if size > 1 and tensor.numel() else None for size, stride in zip(shape, strides))
    return SeenTensor(facts, memory_of(tensor.detach()).to("cpu", copy=True).as_strided(shape, strides))


def has_values(tensor: Tensor) -> bool:
    """Return whether a tensor has dense memory of its own. A wrapper subclass has not, but the tensors in it do."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not hasattr(tensor, "__tensor_flatten__") and _torch.has_memory(tensor)


class Snapshot:
    """The state of the default generators, and of the objects that `roots` lead to.

    It follows containers, attributes and closures. In the user's own code it also follows globals and classes.
    `values` has what it has found by path, such as `model.layers[0].weight`.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self._restorers: list[Callable[[], Any]] = []
        waiting, visited = deque([*roots.items(), *_generators()]), dict[int, Any]()
        while waiting:
            path, obj = waiting.popleft()
            if kinds.is_atom(obj):
                self.values[path] = obj
            elif id(obj) not in visited:
                visited[id(obj)], self.values[path] = obj, f"a {type(obj).__name__}"
                waiting += ((path + step, child) for step, child in self._save(path, obj))

    def restore(self) -> None:
        # The last is first, so that a tensor has its layout back before its `grad` is set.
        for restore in reversed(self._restorers):
            restore()

    def _save(self, path: str, obj: Any) -> Children:
        """Save the state of one object, and yield the objects that it refers to."""
        if kinds.is_a(obj, JittedFunction):
            yield "", obj._fn
        elif kinds.is_a(obj, types.FunctionType):
            yield from self._save_function(obj)
        elif kinds.is_a(obj, type):
            yield from self._save_class(obj)
        elif type(obj) in rng.GENERATOR_TYPES:
            self._restorers.append(functools.partial(rng.restore, states := rng.save([obj])))
            self.values[path] = hash(tuple(states[0][1].tolist() if type(obj) is torch.Generator else states[0][1]))
        elif type(obj).__module__.partition(".")[0] == "numpy":
            self._save_numpy(path, obj)
        else:
            if kinds.container_base(obj):
                yield from self._save_container(path, obj)
            yield from self._save_attributes(obj)
            if kinds.is_tensor(obj):
                yield from self._save_tensor(path, obj)

    def _save_place(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> Any:
        """Save and return the value of one variable or attribute. `MISSING` stands for an absent one."""

        def restore() -> None:
            # A field of a C object may be read-only, and give a new number at each read.
            if (now := read()) is not value and not (type(now) is type(value) in (int, float) and now == value):
                write(value)

        value = read()
        self._restorers.append(restore)
        return value

    def _save_slot(self, descriptor: Any, obj: Any) -> Any:
        read, write = (functools.partial(access, descriptor, obj) for access in (kinds.slot_value, effects.set_slot))
        return self._save_place(read, write)

    def _save_variable(self, owner: Any, name: str) -> Any:
        """Save and return an attribute of a class, or an entry of a dict of globals."""
        namespace = owner if type(owner) is dict else vars(owner)

        def write(value: Any) -> None:
            if isinstance(owner, type):
                effects.set_class_attribute(owner, name, value)
            elif value is MISSING:
                del namespace[name]
            else:
                namespace[name] = value

        return self._save_place(lambda: namespace.get(name, MISSING), write)

    def _save_function(self, function: types.FunctionType) -> Children:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            yield f":{name}", self._save_slot(_CELL, cell)
        if not origins.is_installed(code):
            yield ".__defaults__", (function.__defaults__, function.__kwdefaults__)
            yield from self._save_globals(":", function.__globals__, _names_in(code))

    def _save_globals(self, prefix: str, namespace: dict[str, Any], names: list[str]) -> Children:
        """Save the variables with these names in a module, and in the user's modules that those hold."""
        for name in names:
            value = self._save_variable(namespace, name)
            if kinds.is_a(value, types.ModuleType) and _is_users(value):
                yield from self._save_globals(f"{prefix}{name}.", vars(value), [n for n in names if n != name])
            elif value is not MISSING:
                yield prefix + name, value

    def _save_class(self, cls: type) -> Children:
        yield from ((f".__bases__[{n}]", base) for n, base in enumerate(cls.__bases__))
        if _is_users(sys.modules.get(cls.__module__)):
            for name, value in list(vars(cls).items()):
                if not name.startswith("__") or callable(value):
                    yield f".{name}", self._save_variable(cls, name)

    def _save_container(self, path: str, container: Any) -> Children:
        saved = self._save_contents(container)
        self.values[path] = f"a {type(container).__name__} of length {len(saved)}"
        if type(saved) is dict:
            for position, (key, value) in enumerate(saved.items()):
                yield f"[{key!r}]" if kinds.is_atom(key) else f".values()[{position}]", value
        elif not kinds.is_a(container, (set, frozenset)):
            yield from ((f"[{position}]", item) for position, item in enumerate(saved))

    def _save_contents(self, container: Any) -> Any:
        def identities(contents: Any) -> list[int]:
            return [*map(id, contents), *map(id, contents.values() if type(contents) is dict else ())]

        def restore() -> None:
            if type(container) is not types.MappingProxyType and identities(kinds.contents(container)) != before:
                effects.restore_contents(container, saved)

        before = identities(saved := kinds.contents(container))
        self._restorers.append(restore)
        return saved

    def _save_attributes(self, obj: Any) -> Children:
        cls = type(obj)
        package = str(cls.__module__).partition(".")[0]
        is_of_process = package in sys.stdlib_module_names and cls.__name__ not in _PLAIN_OBJECTS
        if is_of_process or package == "jitcore" or kinds.is_a(obj, types.ModuleType):
            return
        if cls.__dictoffset__:
            yield from ((f".{name}", value) for name, value in self._save_contents(vars(obj)).items())
        for name, slot in _slots_of(cls):
            yield f".{name}", self._save_slot(slot, obj)
        yield ".__class__", cls

    def _save_tensor(self, path: str, tensor: Tensor) -> Children:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{path} is a lazy parameter, which cannot be put back; call its module once first")
        self.tensors[path] = tensor
        if tensor.is_leaf or tensor.retains_grad:
            yield ".grad", self._save_place(lambda: tensor.grad, functools.partial(setattr, tensor, "grad"))
        if has_values(tensor):
            self.values[path] = seen = see(tensor)
            self._restorers.append(functools.partial(_restore_tensor, Metadata.of(tensor), seen.values))

    def _save_numpy(self, path: str, obj: Any) -> None:
        numpy = sys.modules["numpy"]
        if isinstance(obj, numpy.ndarray) and obj.flags.writeable:
            self._restorers.append(functools.partial(numpy.copyto, obj, obj.copy()))
        elif isinstance(obj, numpy.random.RandomState):
            self._restorers.append(functools.partial(obj.set_state, obj.get_state(legacy=False)))
        elif isinstance(obj, numpy.random.Generator):
            self._restorers.append(functools.partial(setattr, obj.bit_generator, "state", obj.bit_generator.state))
        if isinstance(obj, (numpy.ndarray, numpy.generic)):
            with contextlib.suppress(TypeError, ValueError):  # torch lacks its dtype
                self.values[path] = see(torch.from_numpy(numpy.array(obj)))


def _restore_tensor(metadata: Metadata, values: Tensor) -> None:
    memory, saved = memory_of(metadata.alias), memory_of(values)
    if not torch.equal(memory.cpu(), saved):  # memory that has not changed may be read-only
        with torch.inference_mode():
            memory.copy_(saved)
    metadata.restore()


def _generators() -> Children:
    """Yield the generators that a program draws from without naming them."""
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        yield f"the state of the generator on {generator.device}", generator
    yield "the state of random", random.random.__self__  # type: ignore[attr-defined]
    if numpy_random := sys.modules.get("numpy.random"):
        yield "the state of numpy.random", numpy_random.random.__self__


def _is_users(module: Any) -> bool:
    """Return whether a module is the user's own. The `__main__` of a notebook has no file."""
    file = getattr(module, "__file__", None)
    return not origins.is_installed_file(file) if file else getattr(module, "__name__", "") == "__main__"


def _names_in(code: types.CodeType) -> list[str]:
    """Return the names that a function, or one that is defined in it, may use as globals."""
    nested = (name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _names_in(inner))
    return list(dict.fromkeys((*code.co_names, *nested)))


def _slots_of(cls: type) -> Children:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return ((name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType)
