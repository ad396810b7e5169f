"""The exceptions and warnings that users of jitcore may see."""


class TraceError(Exception):
    """A call could not be compiled, and `strict=True` forbids running it in eager."""


class FallbackWarning(UserWarning):
    """A call ran in eager because it could not be compiled."""


class KernelWarning(UserWarning):
    """A kernel failed to build, raised or disagreed with eager; the next executor took its region."""


class InvalidTrace(Exception):
    """A pass raised an exception, or returned a trace that breaks an invariant of the IR."""


def summary(error: BaseException) -> str:
    """Return the type and message of an error for use in a warning, without the C++ stack that nvFuser appends."""
    text = str(error).partition("Exception raised from")[0].strip()
    return f"{type(error).__name__}: {text[:2000]}"
