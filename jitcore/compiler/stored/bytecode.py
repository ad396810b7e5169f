"""Keeps the bytecode of long generated functions, as Python keeps that of modules.

The key is the whole source, which each process still writes from its own recording.
"""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
import sys
from types import CodeType

from jitcore.compiler.stored import files
from jitcore.executors.common import disk

_LONG = 1 << 16  # characters, which take about 10 ms to compile


def compile_or_load(source: str, file: str) -> CodeType:
    """Return the code of a module with this source, as if it were in `file`."""
    if len(source) < _LONG or not _is_on():
        return compile(source, file, "exec", dont_inherit=True)
    python = sys.version, importlib.util.MAGIC_NUMBER, sys.flags.optimize
    if found := files.read(key := disk.digest(f"{python}\0{source}".encode(errors="surrogatepass"))):
        return _moved(marshal.loads(found[0]), file)
    files.write(key, marshal.dumps(code := compile(source, file, "exec", dont_inherit=True)))
    return code


def _is_on() -> bool:
    with contextlib.suppress(ValueError):  # compiling the trace reports a bad limit
        return files.limit() > 0
    return False


def _moved(code: CodeType, file: str) -> CodeType:
    inner = tuple(_moved(each, file) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=inner)
