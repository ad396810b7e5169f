"""Runs the random programs on Python objects, on values that eager refuses, and on extreme values.

The seed decides the kind of a program and its executor. A program that falls back to eager matches, so the run also
fails if too few programs of a kind hit the cache. The first few mismatches are shrunk before they are printed.

    python tests/support/random_widened.py COUNT [FIRST_SEED] [STEP]
"""

import gc
import random
import sys
from collections import Counter, defaultdict

import environment  # noqa: F401  (sets up Triton's interpreter when run as a script)
import random_extremes
import random_objects
import random_refusals
from random_programs import count_failures
from random_sources import Mismatch, shrink

import jitcore

KINDS = {"objects": random_objects, "refusals": random_refusals, "extremes": random_extremes}
# How many of 200 consecutive seeds each kind and executor gets. Building C++ costs as much as twenty other programs.
SHARES = {
    ("objects", "torch"): 150,
    ("refusals", "torch"): 24,
    ("refusals", "triton"): 8,
    ("refusals", "cpp"): 1,
    ("extremes", "torch"): 10,
    ("extremes", "triton"): 5,
    ("extremes", "cpp"): 2,
}
SCHEDULE = [pair for pair, share in SHARES.items() for _ in range(share)]
LEAST_SHARE_OF_HITS = 0.7
MOST_SHRUNK = 5


def run(jobs):
    """Check the program of each (seed, kind, executor). Return the exit status."""
    counts, shrunk = defaultdict(Counter), []

    def check(job):
        seed, kind, executor = job
        module = KINDS[kind]
        counts[kind]["programs"] += 1
        program = module.generate(random.Random(seed), executor)
        try:
            info = jitcore.cache_info(module.check(program))
        except Exception as error:
            failure = error
        else:
            counts[kind].update(matched=1, hit=info.hits > 0, fell_back=info.fallbacks > 0, hits=info.hits)
            return
        if isinstance(failure, Mismatch) and len(shrunk) < MOST_SHRUNK:
            shrunk.append(program := shrink(program, module.check))
        failure.add_note(str(program))
        raise failure

    failures = count_failures(check, jobs)
    idle = [kind for kind, count in counts.items() if count["hit"] < LEAST_SHARE_OF_HITS * count["matched"]]
    for kind, count in counts.items():
        verdict = ", which is too few" * (kind in idle)
        print(f"{kind}: {count['hit']} programs hit the cache{verdict}, {count['hits']} times in all;", end=" ")
        print(f"{count['fell_back']} fell back in some call")
    total = sum(counts.values(), Counter())
    parts = ", ".join(f"{count['matched']} of {count['programs']} {kind}" for kind, count in counts.items())
    print(f"{total['matched']} of {total['programs']} widened random programs match eager ({parts})")
    return int(failures > 0 or bool(idle))


def jobs(count, first=0, step=1):
    # The factor is coprime with the length of the schedule, so that a short run has some of each kind.
    return ((seed, *SCHEDULE[seed * 77 % len(SCHEDULE)]) for seed in range(first, first + count * step, step))


if __name__ == "__main__":
    gc.freeze()  # so that collections skip the objects of torch's modules
    sys.exit(run(jobs(*map(int, sys.argv[1:]))))
