"""The choices and defaults of `cefhri grounding`, `cefhri describe` and `cefhri ask`.

They are outside `cefhri.grounding` because the command line reads them at start-up, and must not import
that package.
"""

from pathlib import Path
from typing import Final, Literal

AimNetModules = Literal["both", "aligning", "integrating", "none"]
FederationMethod = Literal["fedavg", "turns"]

DEFAULT_MODEL_DIRECTORY = Path("grounding")
DEFAULT_METHOD: Final = "fedavg"
DEFAULT_ROUND_COUNT = 12
DEFAULT_BATCHES_PER_TURN = 32
DEFAULT_MODULES: Final = "both"
DEFAULT_WIDTH = 256
DEFAULT_SEED = 0
DEFAULT_FRAME_INTERVAL_S = 2

# The width must be a multiple of this.
ATTENTION_HEAD_COUNT = 8
MAX_WIDTH = 2048
MAX_SEED = 2**31 - 1
