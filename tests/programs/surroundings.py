"""What a call depends on without naming it may change too."""

import abc
import builtins
import inspect
import sys
import types
import warnings
from collections.abc import Mapping, Sequence
from unittest import mock

import torch
from oracle import case, raised


def module_with(gain):
    module = types.ModuleType("named_otherwise")
    module.gain = gain
    return module


@case
def an_optional_module_appears_and_is_replaced(jit):
    @jit
    def f(x):
        try:
            from optional_gains import gain
        except ImportError:
            return x
        return x * gain

    for modules in ({}, {"optional_gains": module_with(2)}, {"optional_gains": module_with(3)}):
        sys.modules.update(modules)
        try:
            yield f(torch.randn(3)), f(torch.randn(3))
        finally:
            sys.modules.pop("optional_gains", None)


def by_exc_info(x):
    return x * len(str(sys.exc_info()[1]))


def by_raising_again(x):
    try:
        raise
    except KeyError:
        return x + 1
    except (RuntimeError, ValueError):
        return x - 1


def by_context(x):
    try:
        raise OSError
    except OSError as error:
        return x + isinstance(error.__context__, KeyError)


def by_returning(x):
    try:
        raise OSError
    except OSError as error:
        return x + 1, error


@case
def the_caller_is_handling_an_exception(jit):
    def seen(result):
        return (result[0], repr(result[1].__context__)) if type(result) is tuple else result

    for f in map(jit, (by_exc_info, by_raising_again, by_context, by_returning)):
        for kind in (KeyError, ValueError) * 2:
            yield seen(f(torch.randn(3)))
            try:
                raise kind("why")
            except kind:
                result = f(torch.randn(3))
            yield seen(result)


@case
def a_warning_becomes_an_error_that_the_call_catches(jit):
    @jit
    def f(x):
        try:
            warnings.warn("careful", BytesWarning, stacklevel=1)
        except BytesWarning:
            return -x
        return x

    for action in ("ignore", "error") * 2:
        with warnings.catch_warnings():
            warnings.resetwarnings()
            warnings.simplefilter(action, BytesWarning)
            yield f(torch.randn(3))


@case
def a_builtin_is_replaced(jit):
    f = jit(lambda x: x * len(oct(64)))
    for replacement in (oct, bin) * 2:
        with mock.patch.object(builtins, "oct", replacement):
            yield f(torch.randn(3))


@case
def a_signature_is_annotated_and_then_stated(jit):
    def inspected(a: int): ...

    f = jit(lambda x: x + (inspect.signature(inspected).parameters["a"].annotation is int))
    stated = inspect.signature(inspected)
    for change in (
        dict,
        lambda: inspected.__annotations__.update(a=str),
        lambda: setattr(inspected, "__signature__", stated),
    ):
        change()
        yield f(torch.randn(3)), f(torch.randn(3))


@case
def a_class_becomes_callable_a_sequence_or_a_mapping(jit):
    class Thing:
        def __len__(self):
            return 0

    @jit
    def f(x, thing):
        match thing:
            case []:
                return x + 2
            case {}:
                return x + 3
        return x + callable(thing)

    for change in (id, lambda cls: setattr(cls, "__call__", print), Sequence.register, Mapping.register):
        change(Thing)
        yield f(torch.randn(3), Thing()), f(torch.randn(3), Thing())


@case
def a_class_becomes_abstract(jit):
    class Gain(abc.ABC):  # noqa: B024
        value = 2

    f = jit(lambda x: x * Gain().value)
    yield f(torch.randn(3)), f(torch.randn(3))
    Gain.apply = abc.abstractmethod(lambda self: None)
    abc.update_abstractmethods(Gain)
    yield raised(lambda: f(torch.randn(3)))


@case
def the_recursion_limit_is_read(jit):
    f = jit(lambda x: x + sys.getrecursionlimit())
    for _ in range(3):
        yield f(torch.randn(3))
