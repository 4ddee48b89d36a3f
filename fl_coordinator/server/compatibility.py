"""Deciding which compatibility hash is the plant's, so that no misconfigured client replaces its model."""

from collections import Counter
from collections.abc import Mapping, Set

from fl_coordinator.protocol.messages import ClientStatus
from fl_coordinator.protocol.settings import BACKBONE_KEY, ModelSettings
from fl_coordinator.storage.registry import StoredVersion


def select_plant_hash(
    statuses: Mapping[str, ClientStatus],
    enrolled_ids: Set[str],
    expected: ModelSettings | None,
    served_model: StoredVersion | None,
) -> str | None:
    """Return the compatibility hash that a run must use, or None if no client's settings are the plant's.

    The served version's hash stays while the coordinator's settings are those that the version was made
    with. Otherwise, the clients that have the coordinator's settings decide. Settings cannot show that two
    paths have the same weights, or that one path has new weights, so that takes every enrolled client. If no
    version has to be kept, it suffices that the paths end in the same name.

    Args:
        statuses: The latest status of each client that has a model, online or not.
        enrolled_ids: All of the plant's clients.
        expected: The coordinator's settings. None matches any.
        served_model: The served version, or None for version 0.
    """
    client_counts = Counter(status.compatibility_hash for status in statuses.values())
    settings_by_hash = {value: find_model_settings(statuses, value, expected) for value in client_counts}
    differing_keys = {
        value: _list_differing_keys(settings, expected) for value, settings in settings_by_hash.items()
    }
    matching_hashes = sorted(value for value, keys in differing_keys.items() if not keys)
    is_unanimous = len(client_counts) == 1 and statuses.keys() >= enrolled_ids
    has_unanimous_alias = is_unanimous and [BACKBONE_KEY] in differing_keys.values()

    served_hash = None
    if served_model:
        served_hash = served_model.version.weights.compatibility_hash
        served_settings = served_model.report.model_settings or settings_by_hash.get(served_hash)
        changed_keys = _list_differing_keys(served_settings, expected)
        if not changed_keys:
            return matching_hashes[0] if is_unanimous and matching_hashes else served_hash
        if changed_keys == [BACKBONE_KEY] and not (matching_hashes or has_unanimous_alias):
            return served_hash

    if has_unanimous_alias:
        return next(iter(client_counts))
    if expected and not matching_hashes:
        matching_hashes = sorted(
            value
            for value, settings in settings_by_hash.items()
            if settings
            and differing_keys[value] == [BACKBONE_KEY]
            and settings.backbone_name == expected.backbone_name
        )
    # A hash without reported settings matches any, so it does not outvote one whose settings are confirmed.
    return max(
        matching_hashes,
        key=lambda value: (settings_by_hash[value] is not None, client_counts[value], value == served_hash),
        default=None,
    )


def find_model_settings(
    statuses: Mapping[str, ClientStatus], compatibility_hash: str, expected: ModelSettings | None
) -> ModelSettings | None:
    """Return the settings of a client with `compatibility_hash`, as close to `expected` as any, or None."""
    reported_settings = [
        status.settings.model
        for status in statuses.values()
        if status.settings and status.compatibility_hash == compatibility_hash
    ]
    return min(
        reported_settings, key=lambda settings: len(_list_differing_keys(settings, expected)), default=None
    )


def _list_differing_keys(settings: ModelSettings | None, expected: ModelSettings | None) -> list[str]:
    """Return the config keys whose values differ. Unknown settings differ in none."""
    return settings.list_differing_keys(expected) if settings and expected else []
