"""Export and import of labels, as CSV and in Label Studio's formats."""

import csv
import io
import json
import random
from xml.etree import ElementTree

import pytest

from cefhri.labelling.label_files import export_labels, import_label_file, import_labels, write_label_file
from cefhri.storage.cell import open_clip_store
from dev_support.browser import FORMULA_LIKE_NAME, HTML_LIKE_NAME
from edge_models.errors import DatasetError, InvalidArgumentError


def create_store(config, cell="press", first_clip_index=0):
    """Return a store with the clips from `first_clip_index` to 3. Equal indices give equal clip keys."""
    store = open_clip_store(config, cell)
    for index in range(first_clip_index, 4):
        store.add_clip(b"video", 3.2, recorded_at=1000.5 + index)
    return store


@pytest.fixture
def store(config):
    return create_store(config)


def list_labels(store):
    return [clip.label for clip in store.list_clips()]


def label_clips_in_order(store, actions):
    store.set_labels({clip_id: action.id for clip_id, action in enumerate(actions, 1)})


@pytest.mark.parametrize("export_format", ["csv", "json"])
def test_round_trip_keeps_arbitrary_action_names_and_drops_pseudo_labels(config, export_format):
    rng = random.Random(0)
    for trial in range(10):
        names = ["".join(rng.choices("=+-@;,\"' üa1", k=4)).strip() + f"x{index}" for index in range(2)]
        special_name = FORMULA_LIKE_NAME if trial % 2 else HTML_LIKE_NAME
        trial_config = config.with_overrides(actions=[names[0], special_name, names[1]])
        source_store = create_store(trial_config, f"a{trial}")
        target_store = create_store(trial_config, f"b{trial}")
        label_clips_in_order(source_store, trial_config.actions[:3])
        source_store.set_pseudo_labels({4: "idle"})
        content = export_labels(source_store, trial_config, export_format)
        assert import_labels(target_store, trial_config, f"x.{export_format}", content) == (3, 0, [])
        assert list_labels(target_store) == list_labels(source_store)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_exported_field_is_a_formula_under_any_delimiter(config, store, delimiter):
    config = config.with_overrides(actions=[FORMULA_LIKE_NAME, "+a", "-b", "c,=d"])
    label_clips_in_order(store, config.actions[:4])
    text = export_labels(store, config, "csv").decode("utf-8-sig")
    fields = [field for row in csv.reader(io.StringIO(text), delimiter=delimiter) for field in row]
    assert not [field for field in fields if field.lstrip().startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize(
    "text",
    [
        "clip,label\n1,red\n3,blue",
        "\ufeffLabel;Clip\r\n RED ;1,0\r\n;2\r\n\r\nblue;3\r\nblue;3\r\n",
        "sep=;\nWeek 3\n\nclip\tnote\tlabel\n1\ta, b\tred\nclip\tnote\tlabel\n3.0\t\tBlue\t\t\n",
        'clip, label\r1, "red"\r3, blue\r',
    ],
)
def test_csv_dialects_of_spreadsheets_are_imported(config, store, text):
    import_labels(store, config, "x.csv", text.encode())
    assert list_labels(store) == ["red", None, "blue", None]


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("x.csv", b"clip,label\n1,red\n2,purple", "At line 3, 'purple' is not one"),
        ("x.csv", b"clip,label\n1,red\n1,blue", "Keep one"),
        ("x.csv", b"clip,label\n1,red\n1.000,blue", "in digits"),
        ("x.csv", b"clip,label\n1,red,blue", "more fields"),
        ("x.csv", b"clip,label,label\n1,red,blue", "two columns"),
        ("x.csv", b"clip,label\n77,red", "has none"),
        ("x.csv", b"1,red", "no header"),
        ("x.csv", b"x" * 200_000, "not CSV"),
        ("x.csv", "clip,label\n1,red".encode("utf-16"), "CSV UTF-8"),
        ("x.json", b'[{"video": "a.mp4"}]', "task 1, data"),
        ("x.csv", b'clip,label,note\n1,red,\n2,red,"odd\n3,blue,\n', "from line 3 on"),
        ("x.csv", b"clip,label,cell\n1,red,weld", "of the cell 'weld'"),
        ("x.json", b"[" * 100_000, "Label Studio"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_reports_its_cause_and_changes_nothing(
    config, store, filename, content, expected_message
):
    with pytest.raises(DatasetError, match=expected_message):
        import_labels(store, config, filename, content)
    assert list_labels(store) == [None] * 4


def test_only_edited_rows_overwrite_annotations_and_only_with_replace(config, store):
    store.set_labels({1: "red", 2: "red"})
    edited_content = export_labels(store, config, "csv").replace(b"\n3,,", b"\n3,blue,")
    store.set_labels({1: "green", 2: None, 3: None}, mark_skipped=True)
    with pytest.raises(DatasetError, match="1 clips were skipped or have another label here"):
        import_labels(store, config, "x.csv", edited_content)
    import_labels(store, config, "x.csv", edited_content, replace=True)
    assert list_labels(store) == ["green", None, "blue", None]


def test_second_annotation_supersedes_the_exported_one_and_foreign_tasks_must_be_unannotated(config, store):
    store.set_labels({1: "red"})
    tasks = [*json.loads(export_labels(store, config, "json")), {"data": {"video": "synced.mp4"}}]
    tasks[0]["annotations"].append({"result": [{"value": {"choices": ["blue"]}}]})
    import_labels(store, config, "x.json", json.dumps(tasks).encode(), replace=True)
    assert list_labels(store) == ["blue", None, None, None]
    tasks[-1]["annotations"] = tasks[0]["annotations"]
    with pytest.raises(DatasetError, match="Task 5 names no clip"):
        import_labels(store, config, "x.json", json.dumps(tasks).encode(), replace=True)


def test_clips_are_matched_by_key_after_their_ids_change(config, store):
    store.set_labels({1: "red", 2: "green"})
    restored_store = create_store(config, "restored", first_clip_index=1)
    result = import_labels(restored_store, config, "x.csv", export_labels(store, config, "csv"))
    assert list_labels(restored_store) == ["green", None, None]
    assert result.missing_locations == ["line 2"]


def test_label_studio_export_is_usable_and_cancelled_annotations_are_ignored(config, store):
    config = config.with_overrides(actions=[HTML_LIKE_NAME, "red"])
    choices = ElementTree.fromstring(export_labels(store, config, "xml")).find("Choices")
    assert [choice.get("value") for choice in choices] == [HTML_LIKE_NAME, "red", "idle"]
    tasks = json.loads(export_labels(store, config, "json"))
    assert (store.directory / tasks[0]["data"]["video"].partition("?d=")[2]).exists()
    result = [{"from_name": choices.get("name"), "value": {"choices": ["red"]}}]
    tasks[0]["annotations"] = [{"result": result, "was_cancelled": True}]
    tasks[1]["annotations"] = [{"result": result}, {"result": result}]
    import_labels(store, config, "x.JSON", json.dumps(tasks).encode())
    assert list_labels(store) == [None, "red", None, None]


def test_label_file_needs_a_known_suffix_and_is_never_overwritten(config, store, tmp_path):
    store.set_labels({1: "red"})
    path = tmp_path / "labels.CSV"
    write_label_file(store, config, path)
    assert import_label_file(create_store(config, "weld"), config, path) == (1, 0, [])
    with pytest.raises(InvalidArgumentError, match="exists already"):
        write_label_file(store, config, path)
    with pytest.raises(InvalidArgumentError, match="which format"):
        write_label_file(store, config, tmp_path / "labels.txt")
