"""What jitcore raises and warns."""


class TraceError(Exception):
    """A call could not be compiled, and `strict=True` forbids running it in eager."""


class FallbackWarning(UserWarning):
    """A call ran in eager because it could not be compiled."""


class KernelWarning(UserWarning):
    """A kernel failed to build, raised or disagreed with eager; the next executor took its region."""
