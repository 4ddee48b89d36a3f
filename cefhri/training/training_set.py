"""Selecting the clips that a cell trains on."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.holdout import HoldoutSplit
from cefhri.training.feature_extractor import FeatureExtractor
from cefhri.training.pseudo_labels import PseudoLabeller
from cefhri.training.run_labels import RunLabelRecord
from edge_models.errors import DatasetError
from edge_models.nn.network import Network
from edge_models.schema import Action
from edge_models.utils.files import get_file_fingerprint
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EligibilityRule:
    """Which labelled clips a kind of head can use.

    Attributes:
        select_clips: Given clips and the model's label ids, returns the eligible clips.
        hint: What the user can do if too few clips are eligible.
        get_warning: Given labelled clips, returns a fault that keeps some of them from being eligible.
    """

    select_clips: Callable[[Sequence[Clip], Collection[str]], list[Clip]]
    hint: str = "Label more."
    get_warning: Callable[[Sequence[Clip]], str | None] = lambda clips: None


def select_clips_by_label(clips: Sequence[Clip], label_ids: Collection[str]) -> list[Clip]:
    """Return the `clips` whose label is in `label_ids`."""
    return [clip for clip in clips if clip.label in label_ids]


def select_clips_if_multiclass(clips: Sequence[Clip], label_ids: Collection[str]) -> list[Clip]:
    """Return the `clips` whose label is in `label_ids`, or none if a head cannot be cross-validated on them.

    That takes two classes, and two clips of at least one of them.
    """
    matching_clips = select_clips_by_label(clips, label_ids)
    class_count = len({clip.label for clip in matching_clips})
    return matching_clips if 1 < class_count < len(matching_clips) else []


class TrainingSetSelector:
    """Selects the readable, eligible clips that are not held out, and records them as trained on.

    With a `pseudo_labeller`, it adds pseudo-labelled clips, and refreshes their labels once in each run.
    """

    def __init__(
        self,
        clip_store: ClipStore,
        extractor: FeatureExtractor,
        eligibility: EligibilityRule,
        pseudo_labeller: PseudoLabeller | None = None,
    ) -> None:
        self._clip_store = clip_store
        self._extractor = extractor
        self._eligibility = eligibility
        self._pseudo_labeller = pseudo_labeller
        self._holdout = HoldoutSplit(clip_store)
        self._run_labels = RunLabelRecord(clip_store)
        # The fingerprint of each video that could not be read, by clip id.
        self._unreadable_files: dict[int, object] = {}
        self._pseudo_labelled_run_id = ""
        self._warned_labels: set[str] = set()

    def exclude_unreadable_clips(self, clips: Sequence[Clip]) -> list[Clip]:
        """Return `clips` without those that a selection could not read, unless their file has changed."""
        unreadable_files = self._unreadable_files
        return [
            clip
            for clip in clips
            if clip.id not in unreadable_files or unreadable_files[clip.id] != self._get_fingerprint(clip)
        ]

    def select_training_set(
        self,
        network: Network,
        actions: Sequence[Action],
        holdout_fraction: float,
        run_id: str | None,
        check_interrupt: InterruptCheck,
    ) -> list[Clip]:
        """Return the clips to train on, which can never be test clips afterwards.

        Args:
            network: Computes and caches the clips' frozen features.
            actions: The model's labels. Clips with other labels are ignored.
            holdout_fraction: The maximum fraction of each label's clips to hold out.
            run_id: The training run. None, outside a run, keeps the stored pseudo-labels.
            check_interrupt: Called before each clip that has to be computed.

        Raises:
            DatasetError: Fewer than `MIN_CLIP_COUNT` clips are eligible.
        """
        label_ids = [action.id for action in actions]
        labelled_clips = self._clip_store.list_clips(labelled=True)
        self._warn_of_unknown_labels(labelled_clips, label_ids)
        matching_clips = select_clips_by_label(labelled_clips, label_ids)
        readable_clips = self._select_readable_clips(network, matching_clips, check_interrupt)
        readable_ids = {clip.id for clip in readable_clips}
        self._unreadable_files = {
            clip.id: self._get_fingerprint(clip) for clip in matching_clips if clip.id not in readable_ids
        }
        clips = self._exclude_holdout(readable_clips, label_ids, holdout_fraction)

        if self._pseudo_labeller:
            holdout_ids = readable_ids - {clip.id for clip in clips}
            if run_id is not None and run_id != self._pseudo_labelled_run_id:
                self._pseudo_labeller.embed_missing_clips(network, clips, check_interrupt)
                self._pseudo_labeller.refresh_pseudo_labels(label_ids, holdout_ids)
                self._pseudo_labelled_run_id = run_id
            pseudo_labelled_clips = self._pseudo_labeller.list_training_clips(holdout_ids)
            clips = clips + self._select_readable_clips(network, pseudo_labelled_clips, check_interrupt)

        eligible_clips = self._eligibility.select_clips(clips, label_ids)
        if len(eligible_clips) < MIN_CLIP_COUNT:
            raise DatasetError(
                f"The cell has {len(eligible_clips)} usable labelled clips, and needs {MIN_CLIP_COUNT}.",
                hint=self._eligibility.hint,
            )
        eligible_ids = [clip.id for clip in eligible_clips]
        self._holdout.mark_trained(eligible_ids)
        # A clip that was forgotten before it was marked is not counted as forgotten, so it must not be used.
        if _get_sizes(self._clip_store.get_clips(eligible_ids)) != _get_sizes(eligible_clips):
            return self.select_training_set(network, actions, holdout_fraction, run_id, check_interrupt)
        if run_id is not None:
            self._run_labels.add_clips(run_id, eligible_clips)
        return eligible_clips

    def _select_readable_clips(
        self, network: Network, clips: Sequence[Clip], check_interrupt: InterruptCheck
    ) -> list[Clip]:
        """Return those of `clips` whose files are intact and can be decoded, and warn of each other one."""
        damaged_clips = self._clip_store.find_damaged_clips(clips)
        for clip_id, reason in damaged_clips.items():
            log.warning("Clip %d is left out. Its video %s.", clip_id, reason)
        intact_clips = [clip for clip in clips if clip.id not in damaged_clips]
        return self._extractor.select_readable_clips(network, intact_clips, check_interrupt)

    def _get_fingerprint(self, clip: Clip) -> object:
        """Return a value that changes when the clip's video file does."""
        return get_file_fingerprint(self._clip_store.get_video_path(clip.id))

    def _exclude_holdout(self, clips: list[Clip], label_ids: Collection[str], fraction: float) -> list[Clip]:
        """Return `clips` without the holdout, or all of them if too few eligible clips would remain."""
        training_clips = self._holdout.select_training_clips(clips, fraction, MIN_CLIP_COUNT)
        if len(self._eligibility.select_clips(training_clips, label_ids)) < MIN_CLIP_COUNT:
            return clips
        return training_clips

    def _warn_of_unknown_labels(self, clips: Sequence[Clip], label_ids: Collection[str]) -> None:
        """Log a warning, once for each label, for the labels of `clips` that are not in `label_ids`."""
        unknown_labels = {str(clip.label) for clip in clips} - set(label_ids)
        for label in sorted(unknown_labels - self._warned_labels):
            log.warning(
                "The clips labelled %r are kept but not used, since no action has that id. "
                "If you renamed it, give the action that `id` beside its new `name`.",
                label,
            )
        self._warned_labels |= unknown_labels


def _get_sizes(clips: Sequence[Clip]) -> dict[int, int]:
    """Return each clip's file size by id, which changes when forgotten frames are cut out of it."""
    return {clip.id: clip.size_bytes for clip in clips}
