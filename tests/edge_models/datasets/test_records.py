"""The records of a dataset."""

import subprocess
import sys

from edge_models.datasets import create_actions


def test_names_that_differ_in_case_or_spacing_are_one_action():
    actions = create_actions(["Pick_Up", " pick  up", "", "wave"])
    assert [action.name for action in actions] == ["Pick_Up", "wave"]


def test_importing_datasets_loads_no_video_or_model_library():
    script = "import sys, edge_models.datasets; print(*{'av', 'cv2', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
