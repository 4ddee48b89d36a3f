"""Loading datasets from annotation files: lists, tables and COIN's JSON."""

import json
import os
import random
import unicodedata

import pytest

from edge_models.datasets import DatasetOptions, group_by_subset, load_dataset
from edge_models.errors import DatasetError
from edge_models.utils.tables import MAX_FILE_BYTES

VIDEO_NAMES = ["Pick Up/a 1.AVI", "Pick Up/é2.avi", "Wave/b.avi"]
EXPECTED_CLIPS = [(name, name.split("/")[0]) for name in VIDEO_NAMES]


@pytest.fixture
def load_annotations(tmp_path, create_files):
    """Create `VIDEO_NAMES` under videos/, and return a function that writes and loads an annotation file."""
    create_files(tmp_path / "videos", *VIDEO_NAMES)

    def load(content, file_name="videos/list.txt", selector="", split=None, **options):
        create_files(tmp_path, file_name)
        (tmp_path / file_name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(tmp_path / f"{file_name}{selector}", DatasetOptions(**options), split)

    return load


def list_clips(dataset):
    """Return the last two path components and the label of each video."""
    return [("/".join(video.path.parts[-2:]), video.label) for video in dataset.videos]


@pytest.mark.parametrize(
    "text",
    [
        "Pick Up/a 1.AVI Pick Up\nPick Up/é2.avi Pick Up\nWave/b.avi Wave",
        "\ufeffPick Up/a 1.AVI 1\r\nPick Up/é2.avi 1\r\n\r\nWave/b.avi 2\r\nWave/b.avi 2\r\n",
        "Training list, week 3\n\nPick Up\\a 1.AVI\t0\nPick Up\\É2.avi\t0\n./Wave/b.avi\t1\t\n",
        "Pick Up/a 1.AVI\rPick Up/é2.avi\r# and\rWave/b.avi\r",
        '"Pick Up/a 1.AVI";0,0\n"Pick Up/é2.avi";0,0\n;\nWave/b.avi;1,0',
        "My clips;;\nLabel;Note;File name\nPick Up;a, b;a 1\n;;\nPick Up;;é2.avi\nWave;;b\nWave;;b.avi",
        unicodedata.normalize(
            "NFD", "path,label\nD:\\x\\Pick Up\\a 1.avi,0\n/old/Pick Up/é2.avi,0\nWave/b.avi,1"
        ),
    ],
)
@pytest.mark.parametrize("file_name", ["videos/list.txt", "lists/trainlist01.txt"])
def test_every_list_dialect_gives_the_same_clips(load_annotations, text, file_name):
    dataset = load_annotations(text, file_name)
    assert list_clips(dataset) == EXPECTED_CLIPS
    assert dataset.skipped == []


@pytest.mark.parametrize("first_number", [0, 1])
def test_class_numbers_count_from_0_or_1(load_annotations, tmp_path, first_number):
    (tmp_path / "videos" / "classInd.txt").write_text("1 Pick Up\r\n2 Wave\r\n3 Walk\r\n")
    class_numbers = [first_number, first_number, first_number + 1]
    text = "\n".join(f"{name} {number}" for name, number in zip(VIDEO_NAMES, class_numbers, strict=True))
    assert list_clips(load_annotations(text)) == EXPECTED_CLIPS
    videos = load_annotations(f"a 1.AVI {first_number}\nb.avi {first_number + 2}").videos
    assert [video.label for video in videos] == ["Pick Up", "Walk"]
    with pytest.raises(DatasetError, match="may count from 0 or from 1"):
        load_annotations("a 1.AVI 1\nb.avi 2")
    with pytest.raises(DatasetError, match="do not follow the files' directories"):
        load_annotations(f"{VIDEO_NAMES[0]} 1\n{VIDEO_NAMES[1]} 2")


def test_list_resolves_directories_of_frames_and_reports_unusable_lines(
    load_annotations, tmp_path, create_files
):
    create_files(tmp_path, "videos/frames/take 1/1.jpg", "videos/frames/take 2/1.jpg")
    dataset = load_annotations(
        "frames/take 1\t40  07\nframes/take 2 8\nWave/a 1.AVI 8\nframes/gone 8\nWave/b.avi"
    )
    assert list_clips(dataset) == [("frames/take 1", "07"), ("frames/take 2", "8")]
    assert [file.reason.split(", ")[1:3] for file in dataset.skipped] == [
        ["at line 3 of list.txt", "is not there. If the videos lie elsewhere"],
        ["at line 4 of list.txt", "is not there. If the videos lie elsewhere"],
        ["at line 5 of list.txt", "has no label."],
    ]


@pytest.mark.parametrize("missing_line", ["Wave up/c 0", "b 2 0", "c 0", "#1.mp4 0"])
def test_missing_file_is_not_mistaken_for_a_title_or_a_shorter_name(load_annotations, missing_line):
    dataset = load_annotations(f"{missing_line}\nb 1 # blurry")
    assert list_clips(dataset) == [("Wave/b.avi", "1")]
    assert len(dataset.skipped) == 1


def test_corrected_class_number_overrides_the_directory(load_annotations, tmp_path, create_files):
    names = [f"{action}/{number}.mp4" for action in ("Run", "Sit") for number in range(10)]
    create_files(tmp_path / "videos", *names)
    class_numbers = [0] * 11 + [1] * 9
    text = "\n".join(f"{name} {number}" for name, number in zip(names, class_numbers, strict=True))
    assert [video.label for video in load_annotations(text).videos] == ["Run"] * 11 + ["Sit"] * 9


@pytest.mark.parametrize("file_name", ["videos/list.txt", "lists/a.txt"])
def test_video_is_preferred_to_its_frames_and_found_despite_a_contact_sheet(
    load_annotations, tmp_path, create_files, file_name
):
    create_files(
        tmp_path, "videos/c.mp4", "videos/c/1.jpg", "lists/contact-sheet.jpg", "lists/run/report.html"
    )
    assert list_clips(load_annotations("c x", file_name)) == [("videos/c.mp4", "x")]


def test_clip_may_be_in_two_subsets_and_people_are_selected_by_name(load_annotations, tmp_path, create_files):
    create_files(tmp_path / "videos", "P01_R01_1.mp4", "P02_R01_1.mp4")
    text = "path,label,split\nP01_R01_1,x,Training\nP02_R01_1,x,train\nP02_R01_1,x,test"
    groups = group_by_subset(load_annotations(text))
    assert {name: len(group.videos) for name, group in groups.items()} == {"train": 2, "val": 1}
    assert len(load_annotations(text, split="train").videos) == 2
    assert len(load_annotations(text, selector="#P02").videos) == 2


@pytest.mark.parametrize("seed", range(12))
def test_inhard_csv_is_loaded_in_any_spreadsheet_dialect(load_annotations, seed):
    rng = random.Random(seed)
    decimal_mark = rng.choice(".,")
    line_ending = rng.choice(["\n", "\r\n"])
    delimiter = rng.choice(";\t," if decimal_mark == "." else ";\t")
    repeat_count = rng.randint(1, 2)
    title_lines = ["InHARD"] if rng.randint(0, 1) else []
    lines = [
        *title_lines,
        ",File_name,Subject,Action_label,Meta_action_number,Meta_action_label,Action_start_rgb_frame,"
        "Action_start_rgb_sec,Action_end_rgb_sec",
        "0,b,P01,x,2,Consult sheets,68,2.72,9",
        *["1,a 1,P02,y,7,Picking left,282,11.28,1:02.5"] * repeat_count,
        ",,,,,,,,",
        "",
    ]
    text = line_ending.join(lines).replace(",", delimiter).replace(".", decimal_mark)
    content = text.encode(rng.choice(["utf-8", "utf-8-sig"]))
    videos = load_annotations(content, "InHARD.csv").videos
    assert [(video.path.name, video.label, video.span, video.person) for video in videos] == [
        ("b.avi", "Consult sheets", (2.72, 9), "P01"),
        ("a 1.AVI", "Picking left", (11.28, 62.5), "P02"),
    ]
    selection = load_annotations(content, "InHARD.csv", "#p02", label_column="Action_label")
    assert list_clips(selection) == [(VIDEO_NAMES[0], "y")]


def test_coin_steps_are_clips_of_their_subset(load_annotations):
    def make_video_entry(task, subset, *step_labels):
        annotation = [
            {"id": "1", "segment": [index, index + 2.5], "label": label}
            for index, label in enumerate(step_labels)
        ]
        return {"class": task, "subset": subset, "duration": 9.0, "annotation": annotation}

    database = {
        "b": make_video_entry("Tea", "training", "boil", "pour"),
        "gone": make_video_entry("Tea", "training", "boil"),
        "é2": make_video_entry("Egg", "testing", "boil"),
    }
    text = json.dumps({"database": database})
    train = load_annotations(text, "COIN.json", split="train")
    assert [(video.label, video.span) for video in train.videos] == [("boil", (0, 2.5)), ("pour", (1, 3.5))]
    assert [str(file.path) for file in train.skipped] == ["gone"]
    val = load_annotations(text, "COIN.json", split="val", label_column="class")
    assert list_clips(val) == [(VIDEO_NAMES[1], "Egg")]
    assert len(load_annotations(text, "COIN.json").videos) == 3


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("Wave/b.avi a\nWave/b.avi b", "'a' at line 1 and 'b' at line 2"),
        ("Wave/b.avi;1,5;3,5;wave", "Give the columns a header"),
        ("Wave/b.avi 1.5 3.5 wave", "Give the columns a header"),
        ("path,start_frame,end_frame,label\nb,1,30,x", "`start` and `end`, in seconds"),
        ("path,from,to,label\nb,1,30,x", "`start` and `end`, in seconds"),
        ("path,time,label\nb,1,x\nb,9,x", "repeats a file with another 'time'"),
        ("path,time,length,label\nb,1,3,x", "'time' seems to give a time span"),
        ('path,segment,label\nb,"[1, 3]",x', "'segment' seems to give a time span"),
        ("path,interval,label\nb,0:01-0:03,x", "'interval' seems to give a time span"),
        ('video,label\nb,"[{""start"":1,""end"":3,""labels"":[""x""]}]"', "the label is JSON"),
        ('<?xml version="1.0"?>\n<ANNOTATION_DOCUMENT>', "XML or JSON Lines"),
        ('{"video": "Wave/b.avi", "label": "x"}', "XML or JSON Lines"),
        ("Wave/b.avi 0 3", "Give the columns a header"),
        ("path,start,end,label\nb,1,5,3,5,x", "more fields than columns at line 2"),
        ("path;start;end;label\nb;1,5;1.234;x", "another decimal mark"),
        ("path,start,end,label\nb,soon,3,x", "At line 2, the time is 'soon'"),
        ("path,start,end,label\nb,5,3,x", "has no start before its end"),
        ('path,label\nb,"x\na 1,y', "from line 2 on"),
        ("path,verb\nb,x", "--label-column one of: path, verb"),
        ("nowhere.mp4 x", "give --videos"),
        ("", "names no videos"),
        ("Wave/b.avi x".encode("utf-16"), "UTF-8"),
        (
            "path,start,end,label\n" + "".join(f"b,0,{index + 1},x{index}\n" for index in range(1001)),
            "the limit is 1,000",
        ),
        (b'{"database": {"b": {"annotation": [{"segment": [1]}]}}}', "database b annotation 0 segment"),
        (b"{" + b'"a":[' * 50_000, "COIN's JSON"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_ambiguous_or_malformed_file_reports_the_cause(load_annotations, content, expected_message):
    file_name = "videos/list.json" if content[:1] == b"{" else "videos/list.csv"
    with pytest.raises(DatasetError, match=expected_message):
        load_annotations(content, file_name)


def test_recording_date_and_duration_are_not_a_span(load_annotations):
    text = "path;timestamp;duration;lead time;label\nb;2030-01-02 10:00;3;1,5;x"
    assert [video.span for video in load_annotations(text, "videos/list.csv").videos] == [None]


def test_unknown_selector_is_rejected(load_annotations):
    with pytest.raises(DatasetError, match="no subset, person or recording 'p9'"):
        load_annotations("b.avi x", selector="#P9")


def test_name_that_matches_two_files_needs_a_video_directory(load_annotations, tmp_path, create_files):
    create_files(tmp_path, "videos/Depth/b.avi")
    with pytest.raises(DatasetError, match=r"may be .*Depth/b.avi or .*Wave/b.avi"):
        load_annotations("b.avi x")
    assert len(load_annotations("b.avi x", video_directory=tmp_path / "videos" / "Wave").videos) == 1


def test_oversized_file_is_rejected_without_being_read_in_full(tmp_path):
    path = tmp_path / "list.txt"
    path.touch()
    os.truncate(path, 100 * MAX_FILE_BYTES)
    with pytest.raises(DatasetError, match="is over 100 MB"):
        load_dataset(path, DatasetOptions())
