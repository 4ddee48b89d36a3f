"""Keeping a client on the plant's model version: downloading it, evaluating it locally, and installing it."""

import functools
import logging
from typing import NamedTuple

from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.federation.jobs import JOB_ERRORS, Job, JobContext
from cefhri.federation.trainer_interface import InterruptCheck, Trainer
from fl_coordinator.protocol.messages import ModelVersion, parse_version_number
from fl_coordinator.serialization.tensors import Tensors, unpack_tensors

RETRY_INTERVAL_S = 60.0

log = logging.getLogger(__name__)


class EvaluatedVersion(NamedTuple):
    """A version's tensors, and the trainer's reason to reject it, if any."""

    tensors: Tensors
    rejection_reason: str | None


class ModelUpdater:
    """Installs the version that the coordinator serves, unless the trainer rejects it.

    Attributes:
        installed_tag: The tag of the installed version, or an empty string if that cannot be read.
        rejected_tag: The tag of the target version, if it is clearly worse for this client.
        error_message: Why the target version is not installed.
        job: The download and evaluation in progress.
    """

    def __init__(self, trainer: Trainer, job_context: JobContext) -> None:
        self.installed_tag = trainer.get_installed_tag()
        self.rejected_tag: str | None = None
        self.error_message: str | None = None
        self.job: Job[ModelVersion, EvaluatedVersion] | None = None
        self._trainer = trainer
        self._job_context = job_context
        self._target_version: ModelVersion | None = None
        self._is_forced = False
        # The tag that was installed before the model's files were last lost.
        self._lost_tag: str | None = None
        self._next_attempt_s = float("-inf")

    def set_target(self, version: ModelVersion | None, now_s: float, *, is_forced: bool) -> None:
        """Start the update to `version`, unless it is installed, rejected, in progress or awaiting a retry.

        Args:
            version: The served version. None is the base model, which is installed only if forced.
            now_s: The monotonic time.
            is_forced: Whether a person selected the version, in which case it cannot be rejected.
        """
        if (version, is_forced) != (self._target_version, self._is_forced):
            self._abandon_target()
            self._target_version = version
            self._is_forced = is_forced
            self._next_attempt_s = now_s
        if version is None:
            if is_forced and parse_version_number(self.installed_tag):
                self._install_version(None, {})
        elif version.weights.compatibility_hash != self._trainer.compatibility_hash:
            self.error_message = (
                f"Model version {version.number} was made with other `model` settings, so this cell keeps "
                "its own model."
            )
        elif self._should_start_job(version, now_s):
            self.job = self._job_context.create_job(version, version.weights.blob)

    def verify_installed_version(self) -> None:
        """Read the installed tag again. If the version was lost, the next `set_target` installs it anew."""
        try:
            tag = self._trainer.get_installed_tag()
        except EXPECTED_ERRORS as error:
            tag = ""
            self.error_message = f"The cell's model cannot be read: {format_error(error)}"
        if tag == self.installed_tag:
            return
        if parse_version_number(self.installed_tag):
            self._lost_tag = self.installed_tag
            log.warning("The files of %s are missing or damaged.", self._lost_tag, extra={"event": "trouble"})
        self.installed_tag = tag
        # A rejection was relative to the lost version.
        self.rejected_tag = None
        if tag:
            self.error_message = None

    def tick(self, now_s: float) -> None:
        """Advance the update in progress, if any. After a failure, allow a retry in `RETRY_INTERVAL_S`."""
        job = self.job
        if job is None:
            return
        try:
            self._advance_job(job, now_s)
        except JOB_ERRORS as error:
            self.job = None
            self._next_attempt_s = now_s + RETRY_INTERVAL_S
            cause = format_error(error).rstrip(".")
            self.error_message = (
                f"Model version {job.request.number} is not installed: {cause}. "
                "The cell keeps its model, and tries again each minute."
            )

    def _abandon_target(self) -> None:
        """Cancel the update to the previous target version, and clear its rejection or error."""
        if self.job:
            self.job.cancelled.set()
        self.job = None
        self.rejected_tag = None
        self.error_message = None

    def _should_start_job(self, version: ModelVersion, now_s: float) -> bool:
        """Return whether `version` still needs an update, and an attempt may start at `now_s`."""
        if self.job or version.tag in (self.installed_tag, self.rejected_tag):
            return False
        return now_s >= self._next_attempt_s

    def _advance_job(self, job: Job[ModelVersion, EvaluatedVersion], now_s: float) -> None:
        """Move `job` from download to evaluation, or from evaluation to installation or rejection."""
        version = job.request
        packed_tensors = job.poll_download(now_s)
        is_accepted = self._is_forced or version.tag == self._lost_tag
        if packed_tensors and is_accepted and self._trainer.can_install_immediately(version):
            # This bypasses the executor, which is paused while the robot is busy.
            self._install_version(version, unpack_tensors(packed_tensors))
        elif packed_tensors:
            evaluate = functools.partial(self._evaluate_version, version, packed_tensors)
            self._job_context.submit_computation(job, evaluate)
        elif job.future and job.future.done():
            tensors, rejection_reason = job.future.result()
            if rejection_reason and not is_accepted:
                self._reject_version(version, rejection_reason)
            else:
                self._install_version(version, tensors)

    def _evaluate_version(
        self, version: ModelVersion, packed_tensors: bytes, check_interrupt: InterruptCheck
    ) -> EvaluatedVersion:
        """Unpack the tensors of `version` and have the trainer evaluate it. This runs on the executor."""
        tensors = unpack_tensors(packed_tensors)
        return EvaluatedVersion(tensors, self._trainer.evaluate_version(version, tensors, check_interrupt))

    def _reject_version(self, version: ModelVersion, reason: str) -> None:
        """End the update without installing `version`, and record `reason` for the status."""
        self.job = None
        self.rejected_tag = version.tag
        self.error_message = (
            f"The cell keeps its model, since version {version.number} is worse here. {reason}"
        )

    def _install_version(self, version: ModelVersion | None, tensors: Tensors) -> None:
        """Have the trainer install `version`, or the base model if it is None, and end the update."""
        self._trainer.install_version(version, tensors)
        self.installed_tag = self._trainer.get_installed_tag()
        self._lost_tag = None
        self.job = None
        self.error_message = None
        version_number = version.number if version else 0
        log.info("Installed model version %d.", version_number, extra={"event": "installed"})
