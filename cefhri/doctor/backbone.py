"""Checking the backbone's checkpoint files."""

from cefhri.config.settings import Config
from cefhri.doctor.findings import Finding, Findings
from edge_models.backbones.checkpoint import PACKED_BACKBONES_VARIABLE, find_local_checkpoint
from edge_models.backbones.loading import Checkpoint


def check_backbone(config: Config) -> Findings:
    """Check that the configured backbone is on this machine, without downloading it.

    Raises:
        ModelError: Its files are present but cannot be loaded.
    """
    source = config.model.backbone
    if find_local_checkpoint(source):
        checkpoint = Checkpoint(source, config.model.image_size)
        checkpoint.load_weights()
        yield Finding("ok", f"{source} is here, with the SHA-256 {checkpoint.backbone_info.sha256}.")
    else:
        hint = f"Without internet, carry it in with `cefhri pack`, and set {PACKED_BACKBONES_VARIABLE}."
        yield Finding("warn", f"{source} will be downloaded when the cell first starts.", hint)
