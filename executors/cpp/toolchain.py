"""Finds the system's C++ compiler, builds libraries with it, and caches them on disk."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from jitcore.executors.common import disk
from jitcore.logs import log

# Eager neither contracts a multiply and an add across ops nor reorders them, and its integers wrap.
_FLAGS = (
    "-x c++ -std=c++17 -O2 -shared -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math "
    "-fno-strict-aliasing -fno-exceptions -pipe -w"
)
# From each of these groups of flags, we use the first that the compiler accepts.
_CHOICES = (
    ("-march=native -mprefer-vector-width=512", "-march=native", "-mcpu=native", ""),
    ("-fopenmp", "-fopenmp-simd", ""),
    ("-ftree-vectorize -fvect-cost-model=dynamic", ""),
)
_PROBE = "void probe(int* out, int n) {\n#pragma omp parallel for\nfor (int i = 0; i < n; ++i) out[i] = i; }"
_CACHE_BYTES = 256 << 20  # several thousand kernels
_DIGEST_LENGTH = 64  # the characters of the checksum at the end of a cached library


class Unavailable(Exception):
    """There is no compiler that works."""


class CompileError(Exception):
    """The compiler rejected a source. The message is the end of what it printed."""


def _run(command: list[str], source: str) -> str:
    """Run the compiler with `source` on its standard input, and return its output."""
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr[-2000:])
    return done.stdout


@cache
def _make_room(folder: Path) -> None:
    """Remove the least recently used libraries beyond the limit, once in each process that builds any."""
    disk.trim(folder.name, _CACHE_BYTES)


@dataclass(frozen=True)
class Toolchain:
    """A C++ compiler with the flags that it accepts."""

    command: tuple[str, ...]
    identity: str  # of the compiler and of the instruction set that it builds for
    vector_math: ctypes.CDLL | None  # glibc's libmvec

    def has_vector_form(self, function: str, arity: int) -> bool:
        """Return whether libmvec has a SIMD version of a function of the maths library."""
        lanes = 4 if function.endswith("f") and function != "erf" else 2
        return hasattr(self.vector_math, f"_ZGVbN{lanes}{'v' * arity}_{function}")

    def arguments(self) -> list[str]:
        """Return the command line that builds a library from standard input, without the name of its output."""
        return [*self.command, "-", "-lm", *(["-lmvec"] if self.vector_math else [])]

    def _file(self, source: str, flags: tuple[str, ...]) -> Path:
        return disk.directory("cpp") / f"{disk.digest(repr((self.identity, flags, source)).encode())}.so"

    def cached(self, source: str, flags: tuple[str, ...] = ()) -> ctypes.CDLL | None:
        """Return the cache's library for a source, or None if it has no sound one."""
        with suppress(OSError):
            data = disk.load(file := self._file(source, flags))
            if data[-_DIGEST_LENGTH:] == disk.digest(data[:-_DIGEST_LENGTH]).encode():
                disk.touch(file)
                return ctypes.CDLL(str(file))
        return None

    def build(self, source: str, flags: tuple[str, ...] = (), *, parts: Sequence[str]) -> ctypes.CDLL:
        """Build a library, and cache it for each of the sources in `parts`, whose functions it must all have."""
        _make_room(disk.directory("cpp"))
        with tempfile.TemporaryDirectory(prefix="jitcore-") as folder:
            built = Path(folder) / self._file(source, flags).name
            _run([*self.arguments(), *flags, "-o", str(built)], source)
            data = built.read_bytes()
            # A truncated library would crash the loader, so we append a checksum. The loader ignores the extra bytes.
            for part in parts:
                disk.store(self._file(part, flags), data + disk.digest(data).encode())
            return ctypes.CDLL(str(built))

    def library(self, source: str, flags: tuple[str, ...] = ()) -> ctypes.CDLL:
        """Return a source's library, from the cache or newly built. A damaged or read-only cache only costs time."""
        return self.cached(source, flags) or self.build(source, flags, parts=[source])


def find() -> Toolchain:
    """Return the toolchain for the current CXX and PATH, or raise Unavailable."""
    found = _find(os.environ.get("CXX", ""), os.environ.get("PATH", ""))
    if isinstance(found, str):
        raise Unavailable(found)
    return found


@lru_cache(maxsize=8)
def _find(wanted: str, path: str) -> Toolchain | str:
    """Return the toolchain, or the reason why there is none. `path` is only there as part of the cache's key."""
    compiler = shlex.split(wanted) or [name for name in ("g++", "clang++", "c++") if shutil.which(name)][:1]
    if not compiler or not shutil.which(compiler[0]):
        return f"there is no C++ compiler{f' {wanted!r}' if wanted else ''}; install g++, or name one in CXX"
    try:
        tools = _with_best_flags([*compiler, *_FLAGS.split()])
    except (CompileError, OSError) as error:
        return f"{compiler[0]} cannot build a library: {error}"
    log.debug("C++ is built with %s", shlex.join(tools.command))
    return tools


def _probed(command: list[str]) -> Toolchain:
    """Return the toolchain for a command, or raise if it cannot build a library. The cache may know that it can."""
    macros = _run([*command, "-E", "-dM", "-"], "")
    tools = Toolchain(tuple(command), repr((command, sorted(macros.splitlines()), bool(_libmvec()))), _libmvec())
    tools.library(_PROBE)
    return tools


def _with_best_flags(base: list[str]) -> Toolchain:
    """Return the toolchain for `base` with the best of `_CHOICES` that it accepts. Raise if `base` itself fails."""

    def works(flags: str) -> Toolchain | None:
        with suppress(CompileError, OSError):
            return _probed([*base, *flags.split()])
        return None

    if tools := works(" ".join(choices[0] for choices in _CHOICES)):
        return tools
    _probed(base)
    return _probed([*base, *" ".join(next(filter(works, choices)) for choices in _CHOICES).split()])


@cache
def _libmvec() -> ctypes.CDLL | None:
    """Return glibc's library of SIMD maths functions, or None if this system lacks it."""
    with suppress(OSError):
        return ctypes.CDLL("libmvec.so.1")
    return None
