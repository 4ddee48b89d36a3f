"""The registry of model families."""

import subprocess
import sys

import pytest

from cefhri.config.recipes import RECIPES
from edge_models.families import CAUSAL, FAMILIES, LSTM, WINDOWED
from edge_models.heads import Head
from edge_models.nn.network import Network


@pytest.mark.parametrize(
    ("recipe", "family", "is_streaming", "has_closed_form_head", "context_frame_count"),
    [
        ("default", CAUSAL, True, True, 8),
        ("lstm", LSTM, True, False, 0),
        ("paper", WINDOWED, False, False, 0),
    ],
)
def test_recipe_selects_its_family(recipe, family, is_streaming, has_closed_form_head, context_frame_count):
    architecture = RECIPES[recipe].architecture
    assert architecture.family is family
    assert (family.is_streaming, family.has_closed_form_head) == (is_streaming, has_closed_form_head)
    assert architecture.context_frame_count == context_frame_count


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_matches_exactly_one_family(recipe):
    assert sum(family.matches(RECIPES[recipe].architecture) for family in FAMILIES) == 1


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_import_paths_name_a_head_and_a_network(family):
    assert issubclass(family.import_head_class(), Head)
    assert issubclass(family.import_network_class(), Network)


def test_families_and_heads_do_not_import_pytorch():
    code = (
        "import sys; from edge_models.families import FAMILIES; "
        "[family.import_head_class() for family in FAMILIES]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
