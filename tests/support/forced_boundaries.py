"""Forces boundaries at random instructions, so that any program tests the hand-over between segments.

    python tests/support/forced_boundaries.py COUNT [FIRST_SEED]

runs the random tensor programs and the widened ones in that way.
"""

import contextlib
import random
import sys
from unittest import mock

import environment  # noqa: F401  (sets up Triton's interpreter when run as a script)

from jitcore.frontend.segments.recorder import SegmentRecorder
from jitcore.frontend.segments.sites import Cause, Position, Site
from jitcore.runtime import segments


@contextlib.contextmanager
def forced(seed, share, applies=lambda code: True):
    """Mark a `share` of the instructions of each function that `applies`. Yields a list that gets each boundary."""
    rng, make_site, end, taken = random.Random(seed), Site.__init__, SegmentRecorder._end, []

    def marked_site(site, frame=None, caller=None):
        make_site(site, frame, caller)
        if caller and applies(frame.function.__code__):
            for pc in range(len(site.code.instructions)):
                if rng.random() < share:
                    Position(site, pc).mark(Cause.VALUE, "forced")

    def counted_end(recorder, reason, *args, **kwargs):
        taken.extend([reason] * (reason.reason == "forced"))
        return end(recorder, reason, *args, **kwargs)

    with (
        mock.patch.object(Site, "__init__", marked_site),
        mock.patch.object(SegmentRecorder, "_end", counted_end),
        mock.patch.object(segments, "HOT_RUNS", (1, 1, 1000)[seed % 3]),  # so that most of them are linked at once
    ):
        yield taken


def main(count, first=0):
    import random_programs
    import random_widened

    boundaries = 0

    def check(job):
        nonlocal boundaries
        seed, kind, executor = job
        rng = random.Random(seed)
        with forced(seed, rng.choice([0.01, 0.03, 0.1, 0.3])) as taken:
            if seed % 4 == 0:
                random_programs.check(rng, seed % 20 == 0, ["triton" if seed % 16 == 0 else "torch"])
            else:
                module = random_widened.KINDS[kind]
                program = module.generate(rng, executor)
                try:
                    module.check(program)
                except Exception as error:
                    error.add_note(str(program))
                    raise
        boundaries += len(taken)

    failures = random_programs.count_failures(check, random_widened.jobs(count, first))
    print(f"{count - failures} of {count} random programs match eager, with {boundaries} forced boundaries")
    return int(failures > 0 or boundaries < count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
