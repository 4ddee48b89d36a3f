"""Simulate active learning on a pool like a shift's recordings: skewed classes and many irrelevant clips."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cefhri.active_learning.label_codes import SKIPPED, UNANNOTATED
from cefhri.active_learning.query_selector import QuerySelector
from cefhri.active_learning.query_strategies import QueryStrategy
from cefhri.training.cross_validation import ClipDescriptors
from edge_models.datasets import LabelledVideo
from edge_models.heads import Head
from edge_models.schema import WINDOW_LENGTH, Array
from edge_models.video.encoding import encode_mp4
from edge_models.video.reader import load_clip
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from head_solver import HeadSolver, compute_accuracy

# The size of a pool's largest class over that of its smallest.
IMBALANCE_RATIO = 10
IRRELEVANT_FRACTION = 0.375
# A pool samples each kind of irrelevant clip from this many videos.
IRRELEVANT_VIDEOS_PER_KIND = 64


def create_irrelevant_clips(
    solver: HeadSolver,
    training_videos: Sequence[LabelledVideo],
    unrelated_videos: Sequence[LabelledVideo],
    output_directory: Path,
) -> dict[str, list[ClipDescriptors]]:
    """Return clips that show none of the actions, by kind, with `SKIPPED` as their label index.

    A "frozen" clip repeats one frame of a training video, so it has the appearance of an action without the
    motion. Its file is written to `output_directory`. An "other" clip is from `unrelated_videos`.
    """
    rng = np.random.default_rng(0)
    preprocessing = solver.base_model.manifest.preprocessing
    frozen_paths = []
    for index in _sample_indices(len(training_videos), IRRELEVANT_VIDEOS_PER_KIND, rng):
        frame = rng.choice(load_clip(training_videos[index].path, preprocessing))
        frozen_path = output_directory / f"frozen{index}.mp4"
        frozen_path.write_bytes(encode_mp4([frame] * WINDOW_LENGTH, preprocessing.sample_rate_hz))
        frozen_paths.append(frozen_path)
    unrelated_indices = _sample_indices(len(unrelated_videos), IRRELEVANT_VIDEOS_PER_KIND, rng)
    unrelated_paths = [unrelated_videos[index].path for index in unrelated_indices]

    # A clip store imports only labelled videos.
    placeholder_label = training_videos[0].label
    clips_by_kind = {}
    for kind, paths in (("frozen", frozen_paths), ("other", unrelated_paths)):
        clips = solver.compute_descriptors(kind, [LabelledVideo(path, placeholder_label) for path in paths])
        clips_by_kind[kind] = [clip._replace(label_index=SKIPPED) for clip in clips]
    return clips_by_kind


def sample_pool(
    training_clips: Sequence[ClipDescriptors],
    irrelevant_clips_by_kind: Mapping[str, Sequence[ClipDescriptors]],
    seed: int,
) -> list[ClipDescriptors]:
    """Return a shuffled pool of relevant and irrelevant clips, in which each clip's id is its index.

    Class sizes fall geometrically by `IMBALANCE_RATIO` overall. `seed` decides which classes are rare.
    """
    rng = np.random.default_rng(seed)

    def sample_clips(clips: Sequence[ClipDescriptors], count: float) -> list[ClipDescriptors]:
        return [clips[index] for index in _sample_indices(len(clips), round(count), rng)]

    label_indices = rng.permutation(sorted({clip.label_index for clip in training_clips}))
    clips_by_class = [
        [clip for clip in training_clips if clip.label_index == label_index] for label_index in label_indices
    ]
    class_sizes = len(clips_by_class[0]) / np.geomspace(1, IMBALANCE_RATIO, len(label_indices))
    pool = []
    for class_clips, class_size in zip(clips_by_class, class_sizes, strict=True):
        pool += sample_clips(class_clips, class_size)

    irrelevant_count = len(pool) * IRRELEVANT_FRACTION / (1 - IRRELEVANT_FRACTION)
    for irrelevant_clips in irrelevant_clips_by_kind.values():
        pool += sample_clips(irrelevant_clips, irrelevant_count / len(irrelevant_clips_by_kind))

    shuffled_pool = sample_clips(pool, len(pool))
    return [clip._replace(clip_id=index) for index, clip in enumerate(shuffled_pool)]


def _sample_indices(population_size: int, sample_size: int, rng: np.random.Generator) -> list[int]:
    """Draw up to `sample_size` distinct indices below `population_size`, in random order."""
    return [int(index) for index in rng.permutation(population_size)[:sample_size]]


class AnnotationSimulator:
    """Simulates annotating one pool, with its true labels as the oracle, and training on the annotations.

    An annotation array holds a label index, `SKIPPED` or `UNANNOTATED` for each clip of the pool.

    Attributes:
        embeddings: The mean descriptor of each clip, as float16 [clips, features].
        group_dims: The number of features in each feature group.
        true_labels: The annotation that the oracle gives each clip: `SKIPPED` if it is irrelevant.
    """

    def __init__(
        self,
        solver: HeadSolver,
        pool: Sequence[ClipDescriptors],
        validation_clips: Sequence[ClipDescriptors],
        seed: int,
    ) -> None:
        self.embeddings = np.stack([clip.descriptors.mean(axis=0) for clip in pool]).astype(np.float16)
        self.group_dims = list(solver.group_dims.values())
        self.true_labels = np.array([clip.label_index for clip in pool])
        self._solver = solver
        self._pool = pool
        self._validation_clips = validation_clips
        self._seed = seed
        self._query_order_cache: dict[QueryStrategy, list[int]] = {}
        self._accuracy_cache: dict[bytes, float] = {}

    def annotate_pool(self, strategy: QueryStrategy, budget: int) -> Array:
        """Return a new annotation array, after `strategy` has queried `budget` clips one at a time."""
        if strategy not in self._query_order_cache:
            self._query_order_cache[strategy] = self._compute_query_order(strategy)
        queried_indices = self._query_order_cache[strategy][:budget]
        annotations = np.full_like(self.true_labels, UNANNOTATED)
        annotations[queried_indices] = self.true_labels[queried_indices]
        return annotations

    def evaluate_annotations(self, annotations: Array) -> float:
        """Return the validation accuracy of the head that a cell would serve, given `annotations`."""
        # A training run ignores a label that has only one clip.
        label_indices, clip_counts = np.unique(annotations[annotations >= 0], return_counts=True)
        is_trainable = np.isin(annotations, label_indices[clip_counts > 1])
        training_labels = np.where(is_trainable, annotations, UNANNOTATED)
        cache_key = training_labels.tobytes()
        if cache_key not in self._accuracy_cache:
            head = self._train_head(training_labels)
            self._accuracy_cache[cache_key] = compute_accuracy(head, self._validation_clips)
        return self._accuracy_cache[cache_key]

    def _train_head(self, training_labels: Array) -> Head:
        """Solve a head on the labelled clips. With too few clips or classes, return the base model's."""
        clips = [
            clip._replace(label_index=int(label_index))
            for clip, label_index in zip(self._pool, training_labels, strict=True)
            if label_index != UNANNOTATED
        ]
        class_count = len({clip.label_index for clip in clips})
        if len(clips) < MIN_CLIP_COUNT or class_count < 2:
            return self._solver.base_model.head
        return self._solver.solve_head(clips)

    def _compute_query_order(self, strategy: QueryStrategy) -> list[int]:
        """Return the index of every clip, in the order in which `strategy` queries them."""
        base_scores = self._solver.base_model.head.compute_scores(self.embeddings.astype(np.float32))
        selector = QuerySelector(self.embeddings, self.group_dims, base_scores, strategy, self._seed)
        annotations = np.full_like(self.true_labels, UNANNOTATED)
        query_order = []
        for _ in self._pool:
            (query,) = selector.select_queries(annotations, batch_size=1)
            annotations[query.row_index] = self.true_labels[query.row_index]
            query_order.append(query.row_index)
        return query_order
