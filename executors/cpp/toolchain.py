"""Finds the system's C++ compiler, builds libraries with it, and caches them on disk."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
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
_CACHE_BYTES = 256 << 20  # about 16,000 kernels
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

    def _compile(self, source: str, flags: tuple[str, ...], file: Path) -> None:
        _run([*self.arguments(), *flags, "-o", str(file)], source)
        # A truncated library would crash the loader, so we append a checksum. The loader ignores the extra bytes.
        with file.open("ab") as out:
            out.write(disk.digest(file.read_bytes()).encode())

    def library(self, source: str, flags: tuple[str, ...] = ()) -> ctypes.CDLL:
        """Return a source's library, from the cache or newly built. A damaged or read-only cache only costs time."""
        cached = disk.directory("cpp") / f"{disk.digest(repr((self.identity, flags, source)).encode())}.so"
        with suppress(OSError):
            if (data := disk.load(cached))[-_DIGEST_LENGTH:] == disk.digest(data[:-_DIGEST_LENGTH]).encode():
                disk.touch(cached)
                return ctypes.CDLL(str(cached))
        _make_room(cached.parent)
        with tempfile.TemporaryDirectory(prefix="jitcore-") as folder:
            self._compile(source, flags, built := Path(folder) / cached.name)
            disk.store(cached, built.read_bytes())
            return ctypes.CDLL(str(built))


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
        command = _best_command([*compiler, *_FLAGS.split()])
        macros = _run([*command, "-E", "-dM", "-"], "")
    except (CompileError, OSError) as error:
        return f"{compiler[0]} cannot build a library: {error}"
    log.debug("C++ is built with %s", shlex.join(command))
    return Toolchain(tuple(command), repr((command, sorted(macros.splitlines()), bool(_libmvec()))), _libmvec())


def _best_command(base: list[str]) -> list[str]:
    """Return `base` with the best of `_CHOICES` that the compiler accepts. Raise if `base` itself fails."""
    with tempfile.TemporaryDirectory(prefix="jitcore-") as folder:

        def works(flags: list[str]) -> bool:
            with suppress(CompileError):
                return not _run([*base, *flags, "-", "-o", f"{folder}/probe.so"], _PROBE)
            return False

        flags = [flag for choices in _CHOICES for flag in choices[0].split()]
        if not works(flags):
            _run([*base, "-", "-o", f"{folder}/probe.so"], _PROBE)
            flags = [f for choices in _CHOICES for f in next(c for c in choices if works(c.split())).split()]
    return [*base, *flags]


@cache
def _libmvec() -> ctypes.CDLL | None:
    """Return glibc's library of SIMD maths functions, or None if this system lacks it."""
    with suppress(OSError):
        return ctypes.CDLL("libmvec.so.1")
    return None
