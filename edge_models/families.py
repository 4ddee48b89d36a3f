"""The registry of model families.

A manifest does not store its family, because a new field would change every compatibility hash. The family
is derived here from the flags of its `Architecture`, and other code asks `architecture.family` instead of
testing those flags.

To add a family, write its `Network` and its `Head`, and add one `ModelFamily` to `FAMILIES`. The classes are
given by import path, so that a recognizer can ask about a family without importing PyTorch.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol


class ArchitectureFlags(Protocol):
    """The fields of `schema.Architecture` that select a family."""

    @property
    def causal(self) -> bool:
        """Whether the network looks only at earlier frames."""

    @property
    def lstm(self) -> tuple[int, ...]:
        """The hidden size of each LSTM layer in the head."""


@dataclass(frozen=True)
class ModelFamily:
    """A kind of recognizer: how it runs, how its head is fitted, and which classes implement it.

    Attributes:
        name: A unique identifier, which is not stored anywhere.
        is_streaming: True if each frame runs once and a state carries the past. False if every prediction
            runs a whole window of frames.
        head_fitting: "solved" if the head is computed in closed form from sufficient statistics, or
            "trained" if it is trained by gradient descent in rounds.
        follows_people: Whether it can receive a crop of each person. The papers' models take whole frames.
        head_path: The subclass of `heads.Head`, as "module:class".
        network_path: The subclass of `nn.network.Network`, as "module:class".
        matches: Tells whether an architecture belongs to this family.
    """

    name: str
    is_streaming: bool
    head_fitting: Literal["solved", "trained"]
    follows_people: bool
    head_path: str
    network_path: str
    matches: Callable[[ArchitectureFlags], bool] = field(compare=False, repr=False)

    @property
    def has_closed_form_head(self) -> bool:
        """Whether the head is solved from sufficient statistics, and not trained in rounds."""
        return self.head_fitting == "solved"

    def import_head_class(self) -> Any:
        """Return the family's subclass of `heads.Head`."""
        return pkgutil.resolve_name(self.head_path)

    def import_network_class(self) -> Any:
        """Return the family's subclass of `nn.network.Network`. This imports PyTorch."""
        return pkgutil.resolve_name(self.network_path)


CAUSAL = ModelFamily(
    name="causal",
    is_streaming=True,
    head_fitting="solved",
    follows_people=True,
    head_path="edge_models.heads:OpenSetHead",
    network_path="edge_models.nn.causal:CausalNetwork",
    matches=lambda flags: flags.causal and not flags.lstm,
)
"""The default: causal ST-adapters under an LDA head."""

LSTM = ModelFamily(
    name="lstm",
    is_streaming=True,
    head_fitting="trained",
    follows_people=False,
    head_path="edge_models.heads:LstmHead",
    network_path="edge_models.nn.recurrent:LstmNetwork",
    matches=lambda flags: bool(flags.lstm),
)
"""The active-learning paper's model: LSTM layers over a frozen backbone."""

WINDOWED = ModelFamily(
    name="windowed",
    is_streaming=False,
    head_fitting="trained",
    follows_people=False,
    head_path="edge_models.heads:BatchNormLinearHead",
    network_path="edge_models.nn.windowed:WindowedNetwork",
    matches=lambda flags: not flags.causal and not flags.lstm,
)
"""The CEFHRI paper's model and its baselines."""

FAMILIES = (CAUSAL, LSTM, WINDOWED)


def get_family(architecture: ArchitectureFlags) -> ModelFamily:
    """Return the first family in `FAMILIES` that matches `architecture`."""
    return next(family for family in FAMILIES if family.matches(architecture))
