"""The digest of a client's inputs to a run, from which the scheduler learns whether anything is new.

Reports store these digests, so a change in their text starts one extra run in every plant. The text is
therefore built from fixed type names and the serialized keys, and does not depend on Python names.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter

from fl_coordinator.protocol.messages import ClientStatus
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.strategies.recipe import Recipe


@dataclass(frozen=True)
class _Record:
    """Named fields, whose `repr` is `type_name(key=value, ...)`."""

    type_name: str
    fields: Mapping[str, object]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.fields.items())
        return f"{self.type_name}({arguments})"


def format_plan_inputs(plan: TrainingPlan) -> str:
    """Return a canonical text of the plan's labels and recipe."""
    labels = tuple(_Record("Label", label.model_dump(by_alias=True)) for label in plan.labels)
    recipe_fields = TypeAdapter(Recipe).dump_python(plan.recipe, by_alias=True)
    recipe_fields["training"] = _Record("Training", recipe_fields["training"])
    return repr((labels, _Record("Recipe", recipe_fields)))


def compute_input_digest(status: ClientStatus, plan_inputs: str) -> str:
    """Hash all that determines a client's contribution. `plan_inputs` is from `format_plan_inputs`."""
    text = f"{status.compatibility_hash} {status.labels_digest} {plan_inputs}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]
