"""A local plant whose cells train on their clip stores, in this process or on a Ray cluster."""

from collections.abc import Sequence
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.federation.shared_settings import build_shared_settings
from cefhri.federation.trainer_interface import Trainer
from cefhri.simulation.local_plant import LocalPlant
from cefhri.simulation.ray_cluster import RayCluster, RayTrainer
from cefhri.simulation.shared_cache import SharedFeatureCache
from cefhri.storage.cell import open_clip_store
from cefhri.storage.model_store import ModelStore
from cefhri.training.factory import create_shared_head_trainer
from cefhri.training.local_trainer import LocalTrainer
from edge_models.export.build_cache import load_or_build_base_model
from fl_coordinator.server.plan import TrainingPlan


class SimulatedPlant(LocalPlant):
    """A `LocalPlant` with a `LocalTrainer` for each of `cell_names`.

    The cells' clips must already be in `config.data_dir`. With a `cache_directory`, the cells share their
    frozen features there. With a `cluster`, their tasks run on it concurrently.

    Attributes:
        trainers: Each cell's trainer, by name.
    """

    def __init__(
        self,
        config: Config,
        plan: TrainingPlan,
        cell_names: Sequence[str],
        cache_directory: Path | None = None,
        cluster: RayCluster | None = None,
    ) -> None:
        base_model = load_or_build_base_model(config.model_spec)
        self.trainers: dict[str, LocalTrainer] = {}
        for name in cell_names:
            clip_store = open_clip_store(config, name)
            model_store = ModelStore(clip_store.directory, base_model)
            feature_cache = SharedFeatureCache(cache_directory, clip_store) if cache_directory else None
            self.trainers[name] = create_shared_head_trainer(
                name, clip_store, model_store, config.cell, feature_cache, build_shared_settings(config)
            )
        client_trainers: dict[str, Trainer] = {
            name: RayTrainer(trainer, cluster, config, name, cache_directory) if cluster else trainer
            for name, trainer in self.trainers.items()
        }
        super().__init__(config, plan, client_trainers, parallel=cluster is not None)
