"""What jitcore raises and warns."""


class TraceError(Exception):
    """A call could not be compiled, and `strict=True` forbids running it in eager."""


class FallbackWarning(UserWarning):
    """A call ran in eager because it could not be compiled."""


class KernelWarning(UserWarning):
    """A kernel failed to build, raised or disagreed with eager; the next executor took its region."""


class InvalidTrace(Exception):
    """A pass broke an invariant of the IR, or raised."""


def summary(error: BaseException) -> str:
    """An error for a warning, without the C++ stack that nvFuser appends."""
    text = str(error).partition("Exception raised from")[0].strip()
    return f"{type(error).__name__}: {text[:2000]}"
