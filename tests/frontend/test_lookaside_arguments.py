"""Runs every lookaside beside the real callable, on the random arguments of `lookaside_trials`.

`JITCORE_LOOKASIDE_SEEDS` sets the number of seeds of the long test.
"""

import os
import sys
from collections import defaultdict

import lookaside_arguments_python
import lookaside_arguments_torch
import pytest
from lookaside_trials import draw_trial, run

from jitcore.frontend import lookasides
from jitcore.frontend.lookasides import registry

TABLES = [lookaside_arguments_python.TABLE, lookaside_arguments_torch.TABLE]
COVERED = "jitcore.frontend.lookasides."
LONG_SEEDS = int(os.environ.get("JITCORE_LOOKASIDE_SEEDS", "4"))


def subjects_by_handler():
    """Return, by the name of each handler, the callables that it serves, each after its table and its row."""
    lookasides.register_builtins()
    subjects = defaultdict(list)
    for table in TABLES:
        for row in table.rows:
            for fn in row.callables:
                assert (handler := registry.find(fn)), f"{fn} has no lookaside"
                subjects[f"{handler.__module__.rpartition('.')[2]}.{handler.__name__}"].append((table, row, fn))
    return subjects


SUBJECTS = subjects_by_handler()


def test_every_lookaside_has_arguments():
    listed = [fn for subjects in SUBJECTS.values() for _, _, fn in subjects]
    registered = [fn for fn, handler in registry._BY_IDENTITY.values() if handler.__module__.startswith(COVERED)]
    listed += [sys._getframe, breakpoint]  # these give up on the call, which `test_segments.py` tests
    assert not [fn for fn in registered if not any(fn is other for other in listed)]
    members = [fn for fn in listed if id(fn) not in registry._BY_IDENTITY]
    families = [family for family in registry._FAMILIES if family.handler.__module__.startswith(COVERED)]
    assert not [
        family.handler
        for family in families
        if not any(family.belongs(fn) and registry.find(fn) is family.handler for fn in members)
    ]


@pytest.mark.long
@pytest.mark.parametrize("handler", SUBJECTS)
def test_a_lookaside_is_reached_and_matches_the_real_callable(handler):
    for table, row, fn in SUBJECTS[handler]:
        for seed in range(3 * len(row.calls)):
            run(trial := draw_trial(table, row, fn, seed))
            if trial.reached:
                break
        assert trial.reached, f"no trial reaches the lookaside of {fn}"


@pytest.mark.long
@pytest.mark.parametrize("handler", SUBJECTS)
def test_a_lookaside_matches_the_real_callable_on_more_seeds(handler):
    for table, row, fn in SUBJECTS[handler]:
        for seed in range(1, 1 + LONG_SEEDS):
            run(draw_trial(table, row, fn, seed))
