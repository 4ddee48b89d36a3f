"""BORIS's aggregated and tabular exports, with the columns of its versions 7 and 9."""

import pytest

from edge_models.datasets import DatasetOptions, load_dataset
from edge_models.errors import DatasetError

AGGREGATED_V7 = """\
Observation id,Media file,Total length,FPS,Subject,Behavior,Behavior type,Start (s),Stop (s)
obs1,a.mp4,20.000,25.0,ann,pick,STATE,1.000,4.000
obs1,a.mp4,20.000,25.0,ann,drop,POINT,5.000,5.000
obs1,a.mp4,20.000,25.0,bob,pick,STATE,2.000,9.5E+00
"""
TABULAR_V7 = """Observation id,obs1
Player #1,C:/videos/a.mp4
Time offset (s),100.0
{variables}
Time,Media file path,Total length,FPS,Subject,Behavior,Comment,Status
101,C:/videos/a.mp4,20.000,25.0,ann,pick,,START
102,C:/videos/a.mp4,20.000,25.0,bob,pick,,START
104,C:/videos/a.mp4,20.000,25.0,ann,pick,,STOP
105,C:/videos/a.mp4,20.000,25.0,ann,drop,,POINT
109.5,C:/videos/a.mp4,20.000,25.0,bob,pick,,STOP
""".format(variables="\n".join(f"variable {index},0" for index in range(30)))
COLUMNS_V9 = "Observation id,Source,Time offset (s),Media duration (s),Subject,Behavior,Behavior type"
AGGREGATED_V9 = f"""{COLUMNS_V9},Start (s),Stop (s),Media file name,Image index start
obs1,player #1:a.mp4|player #2:b.mp4,-1.0,20.000|20.000,ann,pick,STATE,0.000,3.000,a.mp4,NA
obs1,player #1:a.mp4|player #2:b.mp4,-1.0,20.000|20.000,ann,drop,POINT,4.000,4.000,a.mp4,NA
obs1,player #1:a.mp4|player #2:b.mp4,-1.0,20.000|20.000,bob,pick,STATE,1.000,8.500,a.mp4,NA
"""
TABULAR_V9_HEADER = f"{COLUMNS_V9},Time,Media file name\n"


@pytest.fixture
def load_export(tmp_path, create_files):
    """Return a function that loads a table beside `a.mp4` and `b.mp4`, as clips and reasons for skipping."""
    create_files(tmp_path, "a.mp4", "b.mp4")

    def load(text, label_column=None):
        path = tmp_path / "events.tsv"
        path.write_text(text)
        dataset = load_dataset(path, DatasetOptions(label_column=label_column))
        clips = [(video.path.name, video.span, video.label, video.person) for video in dataset.videos]
        return clips, [file.reason for file in dataset.skipped]

    return load


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("text", [AGGREGATED_V7, TABULAR_V7, AGGREGATED_V9], ids=["v7", "tabular", "v9"])
def test_state_events_are_clips_and_point_events_are_named(text, delimiter, load_export):
    clips, (reason,) = load_export(text.replace(",", delimiter))
    assert clips == [("a.mp4", (1, 4), "pick", "ann"), ("a.mp4", (2, 9.5), "pick", "bob")]
    assert "is the point event 'drop', which has no duration" in reason
    assert load_export(text.replace(",", delimiter), "Behavior")[0] == clips


def test_times_continue_across_the_files_of_an_observation(load_export):
    row_format = "obs1,player #1:a.mp4;b.mp4,0,20.000;30.000,No focal subject,{},{},{},{}\n"
    rows = [
        ("idle", "STOP", 1, "a.mp4"),
        ("pick", "START", 18, "a.mp4"),
        ("pick", "STOP", 23, "b.mp4"),
        ("place", "START", 25, "b.mp4"),
        ("place", "STOP", 27, "b.mp4"),
        ("place", "START", 40, "b.mp4"),
    ]
    clips, reasons = load_export(TABULAR_V9_HEADER + "".join(row_format.format(*row) for row in rows))
    assert clips == [
        ("a.mp4", (18, 20), "pick", ""),
        ("b.mp4", (0, 3), "pick", ""),
        ("b.mp4", (5, 7), "place", ""),
    ]
    assert reasons == [
        "a.mp4, at line 2 of events.tsv, is a STOP with no START.",
        "b.mp4, at line 7 of events.tsv, is a START with no STOP.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        AGGREGATED_V7 + "obs1,b.mp4,20.000,25.0,ann,pick,STATE,12.000,14.000",
        "Player #1,b.mp4\n" + TABULAR_V7,
    ],
    ids=["aggregated", "tabular"],
)
def test_several_files_without_their_durations_are_rejected(text, load_export):
    with pytest.raises(DatasetError, match="several media files, but not their durations"):
        load_export(text)
