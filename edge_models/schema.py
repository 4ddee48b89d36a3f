"""The metadata of a model: its actions, architecture, backbone, preprocessing and manifest.

The fields of these classes are stored as JSON. The JSON of `Architecture` and `Preprocessing` is also hashed
into `Manifest.compatibility_hash`, so adding, renaming or reordering one of their fields makes cells refuse
every stored model version.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from edge_models.errors import InvalidArgumentError
from edge_models.families import ModelFamily, get_family
from edge_models.roi import FULL_FRAME, Region

DEFAULT_BACKBONE = "microsoft/xclip-base-patch32"
FORMAT_VERSION = 2
MAX_ACTIONS = 1000
MAX_NAME_LENGTH = 100
IDLE = "idle"
UNKNOWN = "unknown"
WINDOW_LENGTH = 8
"""The number of sampled frames that one descriptor summarises."""
MIN_TRACK_WINDOW_LENGTH = 5
"""The number of frames in the first window of a new track that a model learns from."""
ADAPTER_KERNEL_SIZE = 3
"""The number of frames that an adapter's temporal convolution spans."""
FEATURE_GROUPS = ("content", "flow", "mover", "slope")
"""The segments of a causal model's descriptor, in order. They are sorted, as the coordinator sorts them."""
ADAPTED_FEATURE_GROUPS = ("content", "slope")
"""The feature groups that the adapters are trained on."""
CROP_SIZE = 128
"""The side of a person's crop in pixels, before rounding to whole patches."""

Array = NDArray[Any]
Tensors = dict[str, Array]
Precision = Literal["int8", "fp16", "fp32"]
Framing = Literal["people", "frame"]
"""What a model receives: a crop of each person, or the whole frame."""


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    def compute_fingerprint(self) -> str:
        """Return a 16-digit hash of the model's JSON."""
        return _hash_text(self.model_dump_json())


class Action(FrozenModel):
    """A class to recognise. Clips are labelled with `id`, so `name` can change without relabelling them."""

    id: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)

    @classmethod
    def from_name(cls, name: str) -> "Action":
        """Create an action whose id is the normalised `name`.

        Raises:
            InvalidArgumentError: `name` is longer than `MAX_NAME_LENGTH`.
        """
        if len(name) > MAX_NAME_LENGTH:
            raise InvalidArgumentError(
                f"The action {name[:20]}... has a name over {MAX_NAME_LENGTH} characters.", hint="Shorten it."
            )
        return cls(id=normalize_label(name), name=name)


class Architecture(FrozenModel):
    """The layers that are added to a backbone, and the backbone tensors that a model version replaces."""

    causal: bool = True
    """True runs each frame once; False runs a whole window for each prediction. Read it through `family`."""
    adapter: Literal["parallel", "sequential", "adaptformer"] = "parallel"
    adapter_blocks: int | None = Field(
        4, ge=0, description="how many of the last blocks have an adapter; None is all"
    )
    adapter_width: int = Field(64, ge=1)
    adapter_scale: float = 2.5
    prompts: int = Field(0, ge=0, description="the number of prompt tokens in each block")
    tuned: tuple[str, ...] = Field((), description="shell patterns for the fine-tuned backbone tensors")
    pretrained: bool = True
    """False replaces the tuned backbone tensors with seeded random values."""
    lstm: tuple[PositiveInt, ...] = Field(
        (), description="the hidden size of each LSTM layer in a causal model's head"
    )

    @property
    def family(self) -> ModelFamily:
        """The model family that `causal` and `lstm` select."""
        return get_family(self)

    @property
    def context_frame_count(self) -> int:
        """The number of earlier frames that one frame's feature depends on."""
        if not self.family.is_streaming:
            return 0
        return (self.adapter_blocks or 0) * (ADAPTER_KERNEL_SIZE - 1)


class ModelSpec(FrozenModel):
    """The settings that fully determine a base model (version 0)."""

    actions: tuple[Action, ...]
    backbone: str = DEFAULT_BACKBONE
    sample_rate_hz: float = 5.0
    image_size: int | None = Field(None, description="None is the backbone's own")
    architecture: Architecture = Architecture()


class RuntimeConfig(FrozenModel):
    """How one machine runs a model. A model version does not depend on these settings."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", Precision] = "auto"
    threads: int = Field(0, ge=0, le=256, description="0 is one for each core")
    skip_still: bool = True
    """Repeat the last prediction, without running the model, while the scene is static."""


class TeacherInfo(FrozenModel):
    """The full backbone that a smaller one was distilled from."""

    sha256: str
    dropped: int = Field(ge=1, description="how many more blocks it has than the student")


class BackboneInfo(FrozenModel):
    """The source, weights hash and licence of a pretrained checkpoint."""

    source: str = Field(description="a Hugging Face name or a local directory")
    sha256: str
    licence: str = UNKNOWN
    teacher: TeacherInfo | None = None


class Sampling(FrozenModel):
    """Frame sampling: `sample_rate_hz` frames a second, each resized without cropping to `size` x `size`."""

    sample_rate_hz: float = Field(gt=0)
    size: int = Field(gt=0)


class Preprocessing(Sampling):
    """Frame sampling, followed by scaling the RGB values to 0..1 and normalising with `mean` and `std`."""

    grid: int = Field(gt=0, description="the number of backbone patches along a side")
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def get_grid(self, framing: Framing) -> int:
        """Return the number of patches along a side of the input. The same weights serve both framings."""
        if framing == "frame":
            return self.grid
        return min(self.grid, round(CROP_SIZE * self.grid / self.size))

    def get_size(self, framing: Framing) -> int:
        """Return the side of the input in pixels."""
        return self.size * self.get_grid(framing) // self.grid


class Manifest(FrozenModel):
    """Everything that describes one model version, apart from its tensors."""

    format_version: int = FORMAT_VERSION
    version: int
    backbone: BackboneInfo
    architecture: Architecture
    preprocessing: Preprocessing
    labels: tuple[Action, ...]
    region: Region = Field(FULL_FRAME, description="the region of interest of a simulated training run")

    @property
    def family(self) -> ModelFamily:
        """The model family of the architecture."""
        return self.architecture.family

    @property
    def compatibility_hash(self) -> str:
        """A hash that is equal for models whose tensors are interchangeable.

        It covers the backbone's weights, the architecture and the preprocessing, but not the path or name
        that the backbone was read from.
        """
        components = (
            self.backbone.sha256,
            self.architecture.compute_fingerprint(),
            self.preprocessing.compute_fingerprint(),
        )
        return _hash_text(" ".join(components))


def _hash_text(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def normalize_label(text: str) -> str:
    """Return the form of a label that ignores case, spacing, underscores and typographic apostrophes."""
    simplified = unicodedata.normalize("NFC", text).replace("_", " ").replace("\u2019", "'")
    return " ".join(simplified.casefold().split())


def find_action(actions: Sequence[Action], text: str) -> Action:
    """Return the first action whose id or name equals `text` after normalisation.

    Raises:
        InvalidArgumentError: No action matches.
    """
    label = normalize_label(text)
    for action in actions:
        if label in (normalize_label(action.id), normalize_label(action.name)):
            return action
    action_names = ", ".join(action.name for action in actions)
    raise InvalidArgumentError(f"{text!r} is not one of the actions.", hint=f"Use one of: {action_names}.")


def filter_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the `names` that match any of the shell `patterns`, in their order."""
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def get_first_scored_index(frame_count: int, context_frame_count: int = 0, framing: Framing = "frame") -> int:
    """Return the index of the frame at which a clip's first scored window ends.

    A clip is scored on the full windows after its context frames. A clip that is too short for one is scored
    on the single partial window that ends at its last frame. With the `framing` `people`, a clip that starts
    its track also gives partial windows, as every person who comes into view does.
    """
    if framing == "people" and not context_frame_count:
        return min(MIN_TRACK_WINDOW_LENGTH, frame_count) - 1
    return min(context_frame_count + WINDOW_LENGTH, frame_count) - 1
