"""The broker's access control list: who may read and write which topics."""

from collections.abc import Iterable
from typing import Literal

from fl_coordinator.pki.authority import COORDINATOR_USERNAME
from fl_coordinator.protocol import topics
from fl_coordinator.storage.members import Member

_Permission = tuple[Literal["read", "write"], str]

_COORDINATOR_PERMISSIONS: list[_Permission] = [
    ("read", topics.format_uplink_topic(topics.ANY, topics.ANY)),
    ("write", topics.format_downlink_topic(topics.ANY, topics.ANY)),
    ("write", topics.CALL),
]


def format_acl(plant: str, members: Iterable[Member]) -> str:
    """Return Mosquitto's ACL file for the coordinator and `members` of `plant`.

    Each member has an entry of its own, since a pattern would still match a revoked certificate.
    """
    entries = [_format_entry(plant, COORDINATOR_USERNAME, _COORDINATOR_PERMISSIONS)]
    for member in members:
        entry = _format_entry(plant, member.key_fingerprint, _get_permissions(member))
        entries.append(f"# {member.name}\n{entry}")
    return "\n".join(entries)


def _get_permissions(member: Member) -> list[_Permission]:
    """Return the topics that `member` may use: a cell its own, and a reader all cells' outputs."""
    if member.role != "cell":
        return [("read", topics.ALL_OUTPUTS)]
    return [
        ("read", topics.CALL),
        ("read", topics.format_downlink_topic(member.name, topics.ANY)),
        ("write", topics.format_uplink_topic(member.name, topics.ANY)),
        ("write", topics.format_output_topic(member.name, topics.ANY_SUBTREE)),
    ]


def _format_entry(plant: str, username: str, permissions: Iterable[_Permission]) -> str:
    """Return the lines of the ACL file that grant `permissions` to `username`."""
    prefix = topics.get_topic_prefix(plant)
    rules = "".join(f"topic {access} {prefix}{topic}\n" for access, topic in permissions)
    return f"user {username}\n{rules}"
