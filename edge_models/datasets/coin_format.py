"""The JSON format of the COIN dataset: the steps of each video, and the task that they belong to."""

from collections.abc import Iterator

from pydantic import BaseModel, Field, FiniteFloat

from edge_models.datasets.records import ListEntry
from edge_models.errors import DatasetError
from edge_models.utils.tables import parse_json


class _CoinStep(BaseModel, coerce_numbers_to_str=True):
    """One annotated step. `segment` is its start and end in seconds."""

    segment: tuple[FiniteFloat, FiniteFloat]
    label: str


class _CoinVideo(BaseModel, coerce_numbers_to_str=True):
    """The annotations of one video."""

    task: str = Field("", alias="class")
    subset: str = ""
    annotation: list[_CoinStep]


class _CoinFile(BaseModel):
    """The whole file. `database` is keyed by the videos' names."""

    database: dict[str, _CoinVideo]


def parse_coin_entries(text: str, label_column: str | None) -> Iterator[ListEntry]:
    """Yield an entry for each step, with its label, or its video's task if `label_column` is `class`."""
    if label_column not in (None, "label", "class"):
        raise DatasetError(
            f"--label-column is {label_column!r}.", hint="For COIN's JSON, give label or class."
        )
    for name, video in parse_json(_CoinFile, text, "COIN's JSON").database.items():
        for step_number, step in enumerate(video.annotation, 1):
            label = video.task if label_column == "class" else step.label
            yield ListEntry(
                f"step {step_number} of {name}", name, label.strip(), step.segment, subset=video.subset
            )
