"""Lets a key or an index that changes between calls pick an item of an older container, without being specialized.

The prologue looks the item up by its own variable for such a *run-time key*. The recorder, though, tells the places of
a container apart by their keys' values. So guards keep each run-time key equal to, or different from, every other key
that the call uses for that container. Whatever reads the container in any other way specializes its run-time keys.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any

from torch.utils.hooks import RemovableHandle

from jitcore.frontend import kinds
from jitcore.frontend.guards.facts import PlainTest
from jitcore.frontend.guards.tracker import GuardSource, SourceTracker

MAX_KEYS = 32  # that one run-time key is compared with


def admit(sources: SourceTracker, container: Any, key: Any) -> bool:
    """Make a run-time int or str a run-time key of `container` if it can be one, and return whether it is."""
    if type(key) not in (int, str) or (source := sources.by_id.get(id(container))) is None:
        return False
    if id(key) in source.run_time_keys:
        return True
    if len(source.covered) + len(source.run_time_keys) > MAX_KEYS or not all(map(kinds.is_atom, source.covered)):
        return False
    if (expression := sources.dynamics.expression_of(key)) is None:
        return False
    for other in source.covered:
        if id(other) not in source.run_time_keys:
            _guard_equality(sources, source, (key, expression), (other, sources.script.constant(other)))
    for other in source.run_time_keys.values():
        _guard_equality(sources, source, (key, expression), other)
    source.run_time_keys[id(key)] = key, expression
    return True


def relate(sources: SourceTracker, source: GuardSource, key: Any) -> None:
    """Guard how a key that is about to be used compares with the run-time keys of a container."""
    if id(key) in source.run_time_keys:
        return
    if type(key) not in kinds.ATOMS:
        specialize(sources, source)
    for other in source.run_time_keys.values():
        _guard_equality(sources, source, other, (key, sources.script.constant(key)))


def specialize(sources: SourceTracker, source: GuardSource) -> None:
    """Turn the run-time keys of a container into constants."""
    for key, expression in source.run_time_keys.values():
        sources.guard_value(expression, key, f"a key of {source.path}")
        sources.specialize(key)
    source.run_time_keys.clear()


def _guard_equality(sources: SourceTracker, source: GuardSource, a: tuple[Any, str], b: tuple[Any, str]) -> None:
    """Guard that two keys, each given with its expression, stay equal or stay different."""
    (first, first_text), (second, second_text) = a, b
    if isinstance(first, str) == isinstance(second, str) and first_text != second_text:
        is_equal = bool(first == second)
        failure = f"{first_text} {'!=' if is_equal else '=='} {second_text}"
        claim = f"the key {first_text} of {source.path} is {'' if is_equal else 'not '}{second_text}"
        sources.guard(failure, claim, first_text, PlainTest(failure))


def is_table_of_hooks(source: GuardSource, contents: Any) -> bool:
    """Return whether a container is one of torch's tables of hooks, whose keys are the ids of their handles."""
    is_named_so = type(source.value) is OrderedDict and source.step.endswith("hooks")
    return is_named_so and 0 < len(contents) <= MAX_KEYS and all(type(key) is int for key in contents)


def is_counter_of_hooks(source: GuardSource, key: Any) -> bool:
    """Return whether a place is the counter from which handles take their ids.

    A node that registers a hook on a tensor advances it unseen. That does no harm, since such a hook has another table.
    """
    return source.parent is not None and source.parent.value is RemovableHandle and key == "next_id"


def track_hook_ids(sources: SourceTracker, source: GuardSource, ids: tuple[int, ...]) -> tuple[int, ...]:
    """Guard the keys that a table of hooks had at the start of the call, and return them as the program gets them.

    If they have changed, they become run-time keys, and their copies take their places in the table.
    """
    table, subject = source.value, f"the ids in {source.path}"
    if not sources.is_other_than_before(subject, ids):
        sources.guard_value(f"tuple({source.variable})", ids, f"the content of {source.path}")
        return ids
    variable = sources.script.bind("ids", f"tuple({source.variable})")
    sources.guard(f"len({variable}) != {len(ids)}", f"{source.path} has {len(ids)} items", f"len({variable})")
    tracked = [sources.dynamic_number(key, f"{variable}[{n}]", subject) for n, key in enumerate(ids)]
    for key in tracked:
        if not admit(sources, table, key):
            sources.specialize(key)
    copies, present = dict(zip(ids, tracked)), tuple(table)
    # One call in C moves every entry, so that no other thread finds a hook missing.
    deque(map(table.__setitem__, [copies.get(key, key) for key in present], map(table.pop, present)), maxlen=0)
    return tuple(tracked)
