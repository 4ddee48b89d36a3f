"""Parts of a simulation's result. Their field names are keys of `cefhri simulate --json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CurvePoint:
    """A point of the learning curve: a model of the training run and its validation accuracy.

    Attributes:
        name: `Names alone`, `Closed-form head` or `After round N`.
        rounds: The number of training rounds that the model has had.
        upload_bytes: The bytes that a cell had uploaded by then, averaged over the cells.
        accuracy: The fraction of the validation clips that the model classifies correctly.
        held_out_loss: The Brier score on the clips that the cells held out, if it was measured.
        served: Whether the plant serves this model after the run.
    """

    name: str
    rounds: int
    upload_bytes: int
    accuracy: float
    held_out_loss: float | None = None
    served: bool = False


@dataclass(frozen=True)
class Comparison:
    """The baselines of federated training: centralized training, and each cell training alone.

    Attributes:
        pooled: The accuracy with all clips pooled in one cell.
        pooled_precision: That model's precision, weighted by class support.
        pooled_recall: Its recall, weighted by class support.
        pooled_f1: Its F1 score, weighted by class support.
        alone: Each cell's accuracy when it trains alone, or None if it then produces no model.
    """

    pooled: float
    pooled_precision: float
    pooled_recall: float
    pooled_f1: float
    alone: list[float | None]
