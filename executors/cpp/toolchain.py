"""The system's C++ compiler, and the libraries that it builds, which are kept on disk."""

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
# From each group, the first that the compiler takes.
_CHOICES = (
    ("-march=native -mprefer-vector-width=512", "-march=native", "-mcpu=native", ""),
    ("-fopenmp", "-fopenmp-simd", ""),
    ("-ftree-vectorize -fvect-cost-model=dynamic", ""),
)
_PROBE = "void probe(int* out, int n) {\n#pragma omp parallel for\nfor (int i = 0; i < n; ++i) out[i] = i; }"
_DIGEST = 64  # characters at the end of a file


class Unavailable(Exception):
    """There is no compiler that works."""


class CompileError(Exception):
    pass


def _run(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr[-2000:])
    return done.stdout


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    identity: str  # of the compiler and of the instruction set that it builds for
    vector_math: ctypes.CDLL | None  # glibc's libmvec

    def has_vector_form(self, function: str, arity: int) -> bool:
        lanes = 4 if function.endswith("f") and function != "erf" else 2
        return hasattr(self.vector_math, f"_ZGVbN{lanes}{'v' * arity}_{function}")

    def arguments(self) -> list[str]:
        """To build a library from standard input."""
        return [*self.command, "-", "-lm", *["-lmvec"] * bool(self.vector_math)]

    def _compile(self, source: str, flags: tuple[str, ...], file: Path) -> None:
        _run([*self.arguments(), *flags, "-o", str(file)], source)
        # A loader ignores what follows a library, and a truncated one would crash it.
        with file.open("ab") as out:
            out.write(disk.digest(file.read_bytes()).encode())

    def library(self, source: str, flags: tuple[str, ...] = ()) -> ctypes.CDLL:
        """From the cache, or built and put there. A damaged or read-only cache only costs time."""
        kept = disk.directory("cpp") / f"{disk.digest(repr((self.identity, flags, source)).encode())}.so"
        with suppress(OSError):
            if (data := kept.read_bytes())[-_DIGEST:] == disk.digest(data[:-_DIGEST]).encode():
                return ctypes.CDLL(str(kept))
        with tempfile.TemporaryDirectory(prefix="jitcore-") as folder:
            self._compile(source, flags, built := Path(folder) / kept.name)
            disk.store(kept, built.read_bytes())
            return ctypes.CDLL(str(built))


def find() -> Toolchain:
    found = _find(os.environ.get("CXX", ""), os.environ.get("PATH", ""))
    if isinstance(found, str):
        raise Unavailable(found)
    return found


@lru_cache(maxsize=8)
def _find(wanted: str, path: str) -> Toolchain | str:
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
    with suppress(OSError):
        return ctypes.CDLL("libmvec.so.1")
    return None
