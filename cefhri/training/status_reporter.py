"""What a trainer tells the coordinator about the cell's labels and installed model."""

import hashlib
import hmac
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cefhri.federation.trainer_interface import Inventory
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.model_store import ModelStore
from cefhri.training.run_labels import RunLabelRecord
from cefhri.training.training_set import EligibilityRule, TrainingSetSelector, select_clips_by_label
from edge_models.schema import Action
from fl_coordinator.protocol.messages import parse_version_number
from fl_coordinator.protocol.settings import SharedSettings

LABEL_HASH_LENGTH = 16
ANONYMOUS_BASE_TAG = "v0000-private"
# With less, a round's tensors and the version that follows cannot be stored.
MIN_FREE_BYTES = 5_000_000


class StatusReporter(Protocol):
    """The part of a trainer that supplies the client's status."""

    def get_installed_tag(self) -> str:
        """Return the installed model's tag, or a placeholder if the real one must not leave the cell."""

    def get_inventory(self) -> Inventory:
        """Return the summary to report of the labelled clips."""


@dataclass(frozen=True)
class StoreStatusReporter:
    """Reports the contents of the cell's stores."""

    clip_store: ClipStore
    model_store: ModelStore
    eligibility: EligibilityRule
    selector: TrainingSetSelector
    settings: SharedSettings | None

    def get_installed_tag(self) -> str:
        """Return the tag of the model that the cell serves."""
        return self.model_store.verify_current_tag()

    def get_inventory(self) -> Inventory:
        """Count the eligible clips and the usable clips of each configured action, and hash all labels."""
        labelled_clips = self.clip_store.list_clips(labelled=True)
        intact_clips = self.clip_store.select_intact_clips(labelled_clips)
        assignments = repr([(clip.id, clip.label) for clip in intact_clips])
        readable_clips = self.selector.exclude_unreadable_clips(intact_clips)
        label_ids = {action.id for action in self.model_store.base_model.manifest.labels}
        usable_clips = select_clips_by_label(readable_clips, label_ids)
        eligible_clips = self.eligibility.select_clips(usable_clips, label_ids)
        label_counts = Counter(str(clip.label) for clip in usable_clips)
        warnings = [self.eligibility.get_warning(usable_clips)]
        if unreadable_count := len(labelled_clips) - len(readable_clips):
            warnings.append(
                f"{unreadable_count} of its labelled clips are not used, since their videos are missing or "
                "unreadable. Restore them from a backup, or remove them with `cefhri clips forget`."
            )
        return Inventory(
            len(eligible_clips),
            hashlib.sha256(assignments.encode()).hexdigest()[:LABEL_HASH_LENGTH],
            label_counts,
            withheld_counts=label_counts - Counter(str(clip.label) for clip in eligible_clips),
            forgotten_count=self.clip_store.count_forgotten_trained_clips(),
            stale_run_id=RunLabelRecord(self.clip_store).find_stale_run_id(labelled_clips),
            settings=self.settings,
            fault=self._describe_full_disk(),
            warning=" ".join(filter(None, warnings)) or None,
        )

    def _describe_full_disk(self) -> str | None:
        """Return a message if the cell's disk has too little free space for a run, and otherwise None."""
        directory = self.clip_store.directory
        if shutil.disk_usage(directory).free >= MIN_FREE_BYTES:
            return None
        return f"The disk under {directory} is full. Free some space on it."


@dataclass(frozen=True)
class AnonymizingStatusReporter:
    """Wraps a reporter so that the coordinator cannot confirm a guess at the cell's actions or labels."""

    wrapped: StatusReporter
    actions: Sequence[Action]
    salt: bytes = field(repr=False)

    def get_installed_tag(self) -> str:
        """Return the installed tag, or a constant for the base model, whose tag hashes the action names."""
        tag = self.wrapped.get_installed_tag()
        return tag if parse_version_number(tag) else ANONYMOUS_BASE_TAG

    def get_inventory(self) -> Inventory:
        """Return the clip count, a salted hash of the labels and actions, and no counts by label."""
        inventory = self.wrapped.get_inventory()
        message = f"{inventory.labels_digest} {self.actions}".encode()
        salted_hash = hmac.new(self.salt, message, hashlib.sha256).hexdigest()[:LABEL_HASH_LENGTH]
        return inventory._replace(labels_digest=salted_hash, label_counts={}, withheld_counts={})
