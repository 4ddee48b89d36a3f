"""The inference engines of one backbone: one for whole frames, and one for crops of people."""

from edge_models.inference.engine import InferenceEngine
from edge_models.model_artifact import Model
from edge_models.schema import Framing, RuntimeConfig
from edge_models.tracking.options import DEFAULT_MAX_PEOPLE


class EnginePool:
    """Loads each framing's engine on first use, so that a cell holds only those that its cameras need.

    Attributes:
        runtime: The device, precision and thread count.
        camera_count: The number of cameras in a batch.
        max_people: The number of crops that each camera may have in a batch.
    """

    def __init__(
        self,
        model: Model,
        runtime: RuntimeConfig,
        camera_count: int = 1,
        max_people: int = DEFAULT_MAX_PEOPLE,
    ) -> None:
        """Create a pool for every model that is compatible with `model`."""
        self.runtime = runtime
        self.camera_count = camera_count
        self.max_people = max_people
        self._model = model
        self._engines: dict[Framing, InferenceEngine] = {}

    def get_engine(self, framing: Framing) -> InferenceEngine:
        """Return the engine for `framing`. The errors of its first use are those of `InferenceEngine`."""
        if framing not in self._engines:
            stream_count = self.camera_count * (self.max_people if framing == "people" else 1)
            self._engines[framing] = InferenceEngine(self._model, self.runtime, stream_count, framing=framing)
        return self._engines[framing]
