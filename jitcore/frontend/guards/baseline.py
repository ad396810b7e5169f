"""Remembers the dict versions under which an entry's guards have passed.

A pruned prologue numbers its dicts, and that number is called the dict's *position*. An object is *versioned* if it was
read from such a dict, so that an unchanged version proves that the dict still holds that very object.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

# By the position of each dict that has changed: its new version, those of its objects that must be distinct from all
# others, and those of its containers that must be empty.
Changes = dict[int, tuple[int | None, tuple[Any, ...], tuple[Any, ...]]]
_CONSTANT = -1  # stands in for the position of a dict, for an object that the entry itself keeps alive


def _are_empty(proxies: Iterable[Any]) -> bool:
    """Return whether the containers behind these weak proxies are all alive and empty."""
    try:
        return not any(proxies)
    except ReferenceError:
        return False


class Baseline:
    """The state of an entry's dicts at one cache hit.

    A baseline is never changed, and holds only numbers and weak references, so it keeps nothing alive. An id in
    `owners` is trusted only while the dict that owns it has the same version, and therefore still holds the object.
    """

    __slots__ = ("_all_empty", "empty", "owners", "versions")

    def __init__(self, versions: list[int | None], owners: dict[int, int], empty: dict[int, tuple[Any, ...]]) -> None:
        self.versions = versions  # by position; None matches no version
        self.owners = owners  # by the id of each object that must be distinct, the position of its dict
        self.empty = empty  # by position, weak proxies of the containers that must be empty, such as tables of hooks
        self._all_empty = tuple(itertools.chain.from_iterable(empty.values()))

    @classmethod
    def blank(cls, dict_count: int, constants: tuple[Any, ...]) -> Baseline:
        """Return a baseline against which every dict has changed. All other objects must differ from `constants`."""
        return cls([None] * dict_count, dict.fromkeys(map(id, constants), _CONSTANT), {})

    def valid_versions(self) -> list[int | None]:
        """Return the versions, with None for each dict that holds a container which is no longer empty."""
        if _are_empty(self._all_empty):
            return self.versions
        versions = self.versions.copy()
        for position, proxies in self.empty.items():
            if not _are_empty(proxies):
                versions[position] = None
        return versions

    def are_distinct(self, unversioned: tuple[Any, ...], changed: Changes) -> bool:
        """Return whether all the objects that must be distinct are so.

        The objects of unchanged dicts are known to differ from each other. So it is enough to compare the `unversioned`
        objects and those of the `changed` dicts with each other, and with the ids of the rest.
        """
        objects = [*unversioned]
        for _, versioned, _ in changed.values():
            objects += versioned
        ids = set(map(id, objects))
        return len(ids) == len(objects) and set(map(self.owners.get, ids)) <= {None, *changed}

    def renewed(self, changed: Changes) -> Baseline:
        """Return a new baseline that includes the changes which a cache hit found."""
        versions = self.versions.copy()
        owners = {identity: owner for identity, owner in self.owners.items() if owner not in changed}
        empty = self.empty.copy()
        for position, (version, versioned, containers) in changed.items():
            versions[position] = version
            owners.update(dict.fromkeys(map(id, versioned), position))
            if containers:
                empty[position] = tuple(map(weakref.proxy, containers))
        return Baseline(versions, owners, empty)
