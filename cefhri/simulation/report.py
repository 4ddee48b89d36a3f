"""The HTML report of `cefhri simulate`: a single file, without scripts or external resources."""

from collections import Counter
from collections.abc import Mapping, Sequence

import jinja2

from cefhri.simulation.records import RunResult
from cefhri.simulation.results import Comparison
from edge_models.datasets import LabelledVideo
from edge_models.schema import Action, find_action

# A confusion matrix with more classes is unreadable, so its most frequent errors are listed instead.
MAX_MATRIX_CLASSES = 40


def render_report(
    settings: Mapping[str, object],
    actions: Sequence[Action],
    partitions: Sequence[Sequence[LabelledVideo]],
    run: RunResult,
    comparison: Comparison | None,
) -> str:
    """Render the report of `run` as HTML.

    Args:
        settings: The names and values to list below the headline.
        actions: The classes, in the order of the confusion matrix.
        partitions: The training videos of each cell.
        run: A result that has a learning curve.
        comparison: The baselines, if they were run.
    """
    confusion = Counter(run.evaluation.label_pairs)
    occurring_names = {name for pair in confusion for name in pair}
    class_names = [action.name for action in actions if action.name in occurring_names]
    # A stream can publish `idle` or `unknown` although the model has no such action.
    class_names += sorted(occurring_names.difference(class_names))
    misclassifications = [
        (true_name, predicted_name, clip_count)
        for (true_name, predicted_name), clip_count in confusion.most_common()
        if true_name != predicted_name
    ]
    cell_class_counts = [
        Counter(find_action(actions, video.label).name for video in videos) for videos in partitions
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cefhri.simulation"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        settings=settings,
        run=run,
        curve=run.curve,
        evaluation=run.evaluation,
        comparison=comparison,
        cell_class_counts=cell_class_counts,
        confusion=confusion,
        class_totals=run.evaluation.total_by_label,
        class_names=class_names,
        misclassifications=misclassifications,
        max_matrix_classes=MAX_MATRIX_CLASSES,
    )
