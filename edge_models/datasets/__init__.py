"""Loading labelled videos from the common dataset layouts. Importing this loads no video library."""

from edge_models.datasets.directory_format import load_labelled_directory, load_unlabelled_directory
from edge_models.datasets.loader import DatasetOptions, load_dataset
from edge_models.datasets.records import Dataset, LabelledVideo, SkippedFile, create_actions
from edge_models.datasets.subsets import SplitName, group_by_subset

__all__ = [
    "Dataset",
    "DatasetOptions",
    "LabelledVideo",
    "SkippedFile",
    "SplitName",
    "create_actions",
    "group_by_subset",
    "load_dataset",
    "load_labelled_directory",
    "load_unlabelled_directory",
]
