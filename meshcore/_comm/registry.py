"""meshcore's groups by their names in torch's tables."""

import weakref

from meshcore._comm.group import Group

_groups: weakref.WeakValueDictionary[str, Group] = weakref.WeakValueDictionary()


def enter(group: Group) -> None:
    _groups[group.name] = group
    group.records_calls = not group.is_native  # A native group's calls are recorded in c10d.


def find(name: str) -> Group | None:
    """The open group with this name. torch may have reused the name of one that has ended."""
    group = _groups.get(name)
    return None if group is None or group.stopped else group
