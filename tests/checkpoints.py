"""`python -m tests.checkpoints DIR` writes a random checkpoint with the shape of X-CLIP B/32."""

import sys
from pathlib import Path

from dev_support.checkpoints import write_xclip_b32

if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True)
    write_xclip_b32(output_directory)
