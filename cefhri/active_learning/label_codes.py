"""The negative codes of an `annotations` array, whose other entries are label indices."""

UNANNOTATED = -1
"""No operator has labelled or skipped the clip."""

SKIPPED = -2
"""An operator has seen the clip and given it no label."""
