"""`cefhri distill`, from the owner's backbone through a training run to `evaluate --backbone`."""

import shutil

from safetensors.numpy import load_file

from cefhri.simulation.partitioning import partition_dataset
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_model_store
from cefhri.storage.importing import populate_cells
from dev_support.cli import invoke_cli_json
from edge_models.backbones.checkpoint import WEIGHTS_FILENAME
from edge_models.datasets import load_labelled_directory
from edge_models.evaluation.evaluator import Evaluator
from edge_models.training.distillation import transfer_to_teacher


def test_teacher_weights_never_reach_a_cell(paper_config, videomae, train_dir, val_dir, tmp_path):
    teacher = shutil.copytree(videomae, tmp_path / "owner")
    student = tmp_path / "data" / "student"
    (result,) = invoke_cli_json(
        "distill", val_dir, "--backbone", teacher, "--drop", 2, "--epochs", 10, "--out", student
    )
    assert list(result) == ["blocks", "clips", "error_before", "error_after", "skipped", "backbone"]
    assert (result["blocks"], result["clips"]) == (3, 12)
    assert result["error_after"] < 0.9 * result["error_before"]

    moved_teacher = teacher.rename(tmp_path / "moved")
    config = paper_config.with_overrides(model={"backbone": str(student)})
    cells, _ = populate_cells(config, partition_dataset(load_labelled_directory(train_dir), 2, "iid", 0))
    broadcast_arrays = []
    SimulatedPlant(config, config.build_plan(), cells).run_training(
        lambda state: broadcast_arrays.extend(state.strategy.get_broadcast_tensors().values())
    )
    model = open_model_store(config, cells[0]).load_current().model
    assert Evaluator(load_labelled_directory(val_dir)).evaluate(model).accuracy == 1

    file_contents = [path.read_bytes() for path in config.data_dir.rglob("*") if path.is_file()]
    exposed_bytes = b"".join([*file_contents, *(array.tobytes() for array in broadcast_arrays)])
    teacher_weights = load_file(moved_teacher / WEIGHTS_FILENAME)
    leaked_names = {name for name, array in teacher_weights.items() if array.tobytes()[:64] in exposed_bytes}
    # The final norm is copied on purpose, and shows that the search would find a leak.
    assert leaked_names == {"fc_norm.weight", "fc_norm.bias"}
    student_weights = load_file(student / WEIGHTS_FILENAME)
    assert not any(name.startswith(("blocks.3.", "blocks.4.")) for name in student_weights)
    assert str(teacher).encode() not in exposed_bytes
    assert model.manifest.backbone.licence == "cc-by-nc-4.0"

    model.save(tmp_path / "model")
    (evaluation,) = invoke_cli_json(
        "evaluate", val_dir, "--model", tmp_path / "model", "--backbone", moved_teacher
    )
    transferred_model = transfer_to_teacher(model, str(moved_teacher))
    expected = Evaluator(load_labelled_directory(val_dir)).evaluate(transferred_model)
    assert evaluation["accuracy"] == expected.accuracy
