"""Guards the definition of a Python function of torch that is recorded as one node, such as `F.relu`.

Such a function is not interpreted, and compiled code does not run it again, so a patch of anything that it reads would
go unnoticed. Its *definition* is what a search of its code finds: the globals that it names and their attributes, the
tensor methods that it may call, its own code and defaults, and the same for each helper of torch that it reaches.
"""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from jitcore._torch import callables
from jitcore.frontend import kinds
from jitcore.frontend.guards.facts import DICT, DictTest, PlainTest
from jitcore.frontend.guards.sources import GuardSources
from jitcore.interpreter import MISSING

# The packages whose functions and classes torch's own code calls.
_PACKAGES = frozenset(("torch", "numpy", "opt_einsum", "typing_extensions", *sys.stdlib_module_names))
# The search leaves out the globals that start so. They only warn, or serve arguments with a `__torch_function__`.
_IGNORED = ("warnings", "handle_torch_function", "has_torch_function")
_LRU_CACHE = type(cache(print))
_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "<<": "lshift", ">>": "rshift", "&": "and", "|": "or", "^": "xor",
}  # fmt: skip
_COMPARISONS = {"<": "lt gt", ">": "lt gt", "<=": "le ge", ">=": "le ge", "==": "eq", "!=": "ne", "[]": "getitem"}
# The special methods that an instruction may call, by the symbol of its operator, or else by its name.
_SPECIAL_METHODS = {
    **{symbol: f"{name} r{name}" for symbol, name in _ARITHMETIC.items()},
    **{f"{symbol}=": f"i{name}" for symbol, name in _ARITHMETIC.items()},
    **_COMPARISONS,
    **dict.fromkeys(("BINARY_SUBSCR", "BINARY_SLICE"), "getitem"),
    **dict.fromkeys(("STORE_SUBSCR", "STORE_SLICE"), "setitem"),
    "UNARY_NEGATIVE": "neg",
    "UNARY_INVERT": "invert",
}


class _Names(NamedTuple):
    """The names that a code object reads."""

    paths: tuple[tuple[str, ...], ...]  # each is a global and the attributes after it, such as ("torch", "relu")
    methods: tuple[str, ...]  # the other attributes and the special methods, as far as tensors have them


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of all the code that is nested in it."""
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from _instructions(inner)


@cache
def _names_in(code: types.CodeType) -> _Names:
    paths: list[list[str]] = []
    attributes: list[str] = []
    assigned, in_path = set(), False
    for instruction in _instructions(code):
        opname, name = instruction.opname, instruction.argval
        reads_attribute = opname in ("LOAD_ATTR", "LOAD_METHOD")
        if opname == "LOAD_GLOBAL":
            paths.append([name])
        elif reads_attribute:
            (paths[-1] if in_path else attributes).append(name)
        elif opname == "STORE_GLOBAL":  # such a global is the function's state, and changes without any patch
            assigned.add(name)
        else:
            key = {"BINARY_OP": instruction.argrepr, "COMPARE_OP": name}.get(opname, opname)
            attributes += (f"__{method}__" for method in _SPECIAL_METHODS.get(key, "").split())
        in_path = opname == "LOAD_GLOBAL" or (in_path and reads_attribute)
    return _Names(
        tuple(dict.fromkeys(tuple(p) for p in paths if p[0] not in assigned and not p[0].startswith(_IGNORED))),
        tuple(name for name in dict.fromkeys(attributes) if any(name in vars(base) for base in torch.Tensor.__mro__)),
    )


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def _is_torchs(fn: types.FunctionType) -> bool:
    """Return whether a function and its code are torch's. Its `__module__` does not tell, since `wraps` copies it."""
    scope = fn.__globals__
    return _package(scope.get("__name__")) == "torch" and fn.__code__.co_filename == scope.get("__file__")


def _is_stateless(value: Any) -> bool:
    """Return whether `value`, which is no Python function, is something that torch's code uses without any patch."""
    if kinds.is_a(value, type) or type(value) in kinds.C_BOUND:
        return kinds.is_singleton(value) and _package(value.__module__ or "builtins") in _PACKAGES
    if kinds.is_atom(value) or kinds.is_singleton(value) or type(value) in kinds.CONTAINERS:
        return True
    home = _package(type(value).__module__)
    is_helper_object = home == "torch" and not callable(value) and not kinds.is_tensor(value)
    return is_helper_object or home in ("typing", "logging") or kinds.is_a(value, kinds.TYPE_FORMS)


def _fields(fn: types.FunctionType) -> dict[str, Any]:
    """Return the parts of a function that can be replaced, each by the text that reads it from the function."""
    fields = {".__code__": fn.__code__}
    for name in ("__defaults__", "__kwdefaults__"):
        if (defaults := getattr(fn, name)) is not None:
            fields[f".{name}"] = defaults
    return fields


class Definition:
    """All that one function may read when it is given tensors of one class.

    It `is_patched` if it reaches an object of the program's, such as a function or a mock. The search then stops.
    """

    def __init__(self, fn: types.FunctionType, tensor_class: type) -> None:
        self.methods: set[str] = set()  # the methods that it may call on a tensor by name
        self._tensor_class = tensor_class
        # By the id of a dict or a class, and a name: that owner, and what it holds under the name, or `MISSING`.
        self._entries: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._functions: dict[types.FunctionType, dict[str, Any]] = {}  # each with its `_fields`
        self.is_patched = not _is_torchs(fn)
        self._visit_function(fn)

    def _read(self, owner: Any, name: str) -> Any:
        """Note and return the entry `name` of a dict, or of the namespace of a class."""
        value = _lookup(owner, name)
        if type(owner) is dict or not kinds.is_builtin_type(owner):
            self._entries[id(owner), name] = owner, value
        return value

    def _read_from_class(self, cls: type, name: str) -> Any:
        return next((found for base in cls.__mro__ if (found := self._read(base, name)) is not MISSING), MISSING)

    def _visit(self, value: Any) -> None:
        if type(value) in (staticmethod, classmethod, property):
            self._visit(value.fget if type(value) is property else value.__func__)
        elif type(value) is _LRU_CACHE:
            self._visit(value.__wrapped__)
        elif type(value) is not types.FunctionType:
            self.is_patched |= not _is_stateless(value)
        elif not _is_torchs(value):
            package = _package(value.__globals__.get("__name__"))
            self.is_patched |= package == "torch" or not {package, _package(value.__module__)} <= _PACKAGES
        elif not callables.computes_with_tensors(value):  # its identity is enough, unless it wraps the program's code
            self.is_patched |= _package(value.__module__) not in _PACKAGES
        elif value not in self._functions and not self.is_patched:
            self._visit_function(value)

    def _visit_function(self, fn: types.FunctionType) -> None:
        self._functions[fn] = _fields(fn)
        for cell in fn.__closure__ or ():
            self._visit(cell.cell_contents if cell != types.CellType() else None)
        for default in fn.__defaults__ or ():
            self._visit(default)
        for name in fn.__kwdefaults__ or ():
            self._visit(self._read(fn.__kwdefaults__, name))
        names = _names_in(fn.__code__)
        for path in names.paths:
            self._visit_path(fn, *path)
        for name in names.methods:
            self._visit(found := self._read_from_class(self._tensor_class, name))
            if callable(found) and not name.startswith("__"):
                self.methods.add(name)

    def _visit_path(self, fn: Any, name: str, *attributes: str) -> None:
        """Visit what a global of `fn` and a chain of attributes lead to, as far as modules and classes hold it."""
        if name in fn.__globals__:
            value = self._read(fn.__globals__, name)
        elif kinds.is_a(value := fn.__builtins__.get(name), type) and issubclass(value, BaseException):
            return  # the recorded call did not raise it
        else:
            self._read(fn.__globals__, name)
            value = self._read(fn.__builtins__, name)
        for attribute in attributes:
            if kinds.is_a(value, type):
                value = self._read_from_class(value, attribute)
            elif kinds.is_a(value, types.ModuleType) and not callables.loads_lazily(value, attribute):
                value = self._read(vars(value), attribute)
            else:
                break
        self._visit(value)

    def parts(self) -> list[tuple[str, Any]]:
        """Return each object that the search found, with the name that it was found under."""
        entries = [(name, value) for (_, name), (_, value) in self._entries.items()]
        return entries + [field for fields in self._functions.values() for field in fields.items()]

    def is_current(self) -> bool:
        """Return whether nothing that the search found has been replaced since."""
        pairs = [(_lookup(owner, name), value) for (_, name), (owner, value) in self._entries.items()]
        for fn, fields in self._functions.items():
            pairs += zip_longest(_fields(fn).values(), fields.values())
        return all(now is then for now, then in pairs)

    def guard(self, sources: GuardSources) -> None:
        """Guard all that the search found. In a pruned prologue that costs a test for each dict and each function.

        The objects get no guard sources, which would cost further tests. So the guards do not follow the call's own
        writes to them, and the definition has to be still current when the call ends.
        """
        script = sources.script
        for (_, name), (owner, value) in self._entries.items():
            namespace = owner if type(owner) is dict else sources.namespace_of(owner)
            home = owner.get("__name__", "defaults") if type(owner) is dict else owner.__name__
            source = sources.by_id.get(id(namespace))
            mapping = source.variable if source else script.global_name(namespace, f"{home}_names")
            expected = "None" if value is None else script.global_name(value)
            test = f"{name!r} in {{}}" if value is MISSING else f"{{}}[{name!r}] is not {expected}"
            sources.guard(
                test.format(mapping), f"{home}.{name} is not patched", fact=DictTest(mapping, test.format(DICT))
            )
        for fn, fields in self._functions.items():
            variable = script.global_name(fn)
            tests = (f"{variable}{field} is not {script.global_name(value)}" for field, value in fields.items())
            failure = " or ".join(tests)
            sources.guard(failure, f"{kinds.describe(fn)} has its code and defaults", fact=PlainTest(failure))


def _lookup(owner: Any, name: str) -> Any:
    return (owner if type(owner) is dict else vars(owner)).get(name, MISSING)
