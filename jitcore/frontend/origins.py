"""Tells the user's code from torch's and from other libraries', and words a message in terms of the user's code."""

from __future__ import annotations

import os
import re
import sysconfig
import types
from collections.abc import Sequence
from typing import Any

import torch

from jitcore import errors
from jitcore.interpreter import Frame
from jitcore.ir.trace import Location

_TORCH_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, errors.__file__))
_TRANSFORMS = tuple(
    os.path.join(_TORCH_FOLDERS[0], *part.split("/"))
    for part in ("_functorch", "_higher_order_ops", "_dynamo", "fx", "export", "jit", "nn/attention/flex_attention")
)
_PLAIN_WRAPPERS = ("functional_call.py", "graph_module.py")  # these only call the program
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))
_CALLS_PRIVATE = re.compile(r"it calls (\S*\.)?_")


def is_torch(code: types.CodeType) -> bool:
    """Return whether code belongs to torch or to jitcore."""
    return code.co_filename.startswith(_TORCH_FOLDERS)


def is_ours(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_TORCH_FOLDERS[1])


def is_transform(code: types.CodeType) -> bool:
    """Return whether code belongs to a transform of `torch.func`, or to one of torch's own tracers."""
    file = code.co_filename
    return file.startswith(_TRANSFORMS) and not file.endswith(_PLAIN_WRAPPERS)


def is_installed(code: types.CodeType) -> bool:
    """Return whether code belongs to the standard library or to an installed package, and so is not the user's."""
    return is_installed_file(code.co_filename)


def is_installed_file(file: str) -> bool:
    return file.startswith((*_STANDARD_LIBRARY, *_TORCH_FOLDERS)) or any(folder in file for folder in _PACKAGE_FOLDERS)


def is_foreign(function: Any) -> bool:
    """Return whether a Python function belongs to a library's module that does not use torch, such as json or tqdm."""
    if not is_installed(function.__code__) or is_torch(function.__code__):
        return False
    return not any(map(_is_from_torch, list(function.__globals__.values())))


def is_programs(function: Any) -> bool:
    """Return whether a Python function may compute with tensors, and is neither torch's nor a foreign library's."""
    return not is_torch(function.__code__) and not is_foreign(function)


def _is_from_torch(value: Any) -> bool:
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__")).partition(".")[0] == "torch"
    return type(value) is type(torch.Tensor) and issubclass(value, torch.Tensor)


def in_users_terms(reason: str, frames: Sequence[Frame], location: Location | None) -> tuple[str, Location | None]:
    """Return the reason for a stop and its location, in terms of the library function that the user's code called.

    A module's `forward` counts as the user's code even if it is a library's, since that is where a reader would look.
    """
    codes = [frame.function.__code__ for frame in frames]
    own = [
        n
        for n, code in enumerate(codes)
        if not is_installed(code) or (code.co_name == "forward" and not is_torch(code))
    ]
    if not own or own[-1] == len(frames) - 1:
        return reason, location
    caller, callee = frames[own[-1]], frames[own[-1] + 1]
    location = Location(codes[own[-1]].co_filename, caller.line, codes[own[-1]].co_name)
    name = _public_name(callee)
    is_internal = _CALLS_PRIVATE.match(reason)  # such a name would mean nothing to the user
    return f"it calls {name}, {'which a trace cannot replay' if is_internal else f'where {reason}'}", location


def _public_name(frame: Frame) -> str:
    """Return the name by which a library's user knows the function that a frame runs."""
    function = frame.function
    first = list.__getitem__(frame.slots, 0) if function.__code__.co_argcount else None
    if function.__qualname__.startswith("Module._") and isinstance(first, torch.nn.Module):
        return type(first).__name__
    name = function.__qualname__.removesuffix(".__init__").removesuffix(".__call__").partition(".<locals>")[0]
    public = [part for part in str(function.__module__).split(".") if not part.startswith("_")]
    return name if "." in name or not public else f"{public[0]}.{name}"
