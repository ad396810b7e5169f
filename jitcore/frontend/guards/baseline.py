"""The dict versions under which an entry's guards have passed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

# By the position of each changed dict: its version, the objects that it vouches for, and its empty containers.
Changes = dict[int, tuple[int | None, tuple[Any, ...], tuple[Any, ...]]]
_CONSTANT = -1  # the owner of an object that the entry itself keeps alive


def _are_empty(proxies: Iterable[Any]) -> bool:
    try:
        return not any(proxies)
    except ReferenceError:
        return False


class Baseline:
    """The dicts as one hit saw them. It holds only numbers and weak references, and is never changed.

    An id in `owners` is believed only while its owner has the same version, and so still holds that very object.
    """

    __slots__ = ("_all_empty", "empty", "owners", "versions")

    def __init__(self, versions: list[int | None], owners: dict[int, int], empty: dict[int, tuple[Any, ...]]) -> None:
        self.versions = versions
        self.owners = owners  # for the id of each object that must be distinct, the position of its dict
        self.empty = empty  # by the position of a dict, proxies of its containers that must be empty, such as hooks
        self._all_empty = tuple(itertools.chain.from_iterable(empty.values()))

    @classmethod
    def blank(cls, dict_count: int, constants: tuple[Any, ...]) -> Baseline:
        """Return a baseline against which every dict has changed."""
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

    def are_distinct(self, unvouched: tuple[Any, ...], changed: Changes) -> bool:
        """Return whether these objects and those of the changed dicts differ from each other and from all the rest."""
        objects = [*unvouched]
        for _, vouched, _ in changed.values():
            objects += vouched
        ids = set(map(id, objects))
        return len(ids) == len(objects) and set(map(self.owners.get, ids)) <= {None, *changed}

    def renewed(self, changed: Changes) -> Baseline:
        """Return the baseline of a hit that found these changes."""
        versions = self.versions.copy()
        owners = {identity: owner for identity, owner in self.owners.items() if owner not in changed}
        empty = self.empty.copy()
        for position, (version, vouched, containers) in changed.items():
            versions[position] = version
            owners.update(dict.fromkeys(map(id, vouched), position))
            if containers:
                empty[position] = tuple(map(weakref.proxy, containers))
        return Baseline(versions, owners, empty)
