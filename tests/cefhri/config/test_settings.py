"""Loading, validating and overriding plant.yaml."""

import pytest

from cefhri.arguments import parse_config
from cefhri.config.settings import Config, load_config
from cefhri.errors import format_error
from edge_models.errors import ConfigError, InvalidArgumentError

VALID_YAML = "plant: line-4\nactions:\n  - id: sold\n    name: soudé\ncell:\n  buffer_mb: 50\n"


@pytest.fixture
def load_yaml(tmp_path):
    """A function that writes text or bytes to plant.yaml, and loads it."""

    def write_and_load(content):
        path = tmp_path / "plant.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return write_and_load


def test_the_example_config_loads(pytestconfig):
    config = load_config(pytestconfig.rootpath / "launch" / "plant.yaml")
    assert [action.id for action in config.actions] == ["pick", "place", "screw", "wave", "idle"]


def test_parse_config_accepts_a_config_a_path_a_string_or_none(config, config_path):
    assert parse_config(config) is config
    assert parse_config(config_path) == parse_config(str(config_path)) == config
    assert parse_config(None) == Config()


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML.encode("utf-8-sig"),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("\n", "\r\n"),
        VALID_YAML + "broker:\n",
    ],
)
def test_encoding_line_endings_and_empty_sections_do_not_change_the_config(load_yaml, content):
    assert load_yaml(content) == load_yaml(VALID_YAML)


@pytest.mark.parametrize(("text", "expected_days"), [("null", None), ("~", None), ("NULL", None), ("", 7)])
def test_a_retention_of_null_is_unlimited_and_a_blank_one_is_the_default(load_yaml, text, expected_days):
    config = load_yaml(f"cell:\n  keep_unlabelled_days: {text}\n  buffer_mb: null\nbroker: null")
    assert config == Config().model_copy(update={"cell": config.cell})
    cell_config = config.with_overrides(cell={"record": False}).cell
    assert (cell_config.keep_unlabelled_days, cell_config.buffer_mb) == (expected_days, 10_000)


def test_action_names_may_use_joiners_and_right_to_left_scripts(load_yaml):
    name = "\u0645\u06cc\u200c\u0631\u0648\u062f"
    assert load_yaml(f"actions: [{name}]").actions[0].name == name


def test_an_error_prints_no_control_character_of_the_file(load_yaml):
    with pytest.raises(ConfigError) as error_info:
        load_yaml('"\\e[2Jkey": 1')
    assert "`\\x1b[2Jkey` is not a setting" in format_error(error_info.value)


def test_action_names_keep_their_spelling(load_yaml):
    config = load_yaml("actions: [no, on, 01, Idle, NO, ' on ']")
    assert [action.name for action in config.actions] == ["no", "on", "01", "Idle"]


def test_a_camera_region_defaults_to_the_cell_region(load_yaml):
    cameras = "[a, {name: b, region: [0.5, 0, 1, 1]}, {name: c, region: whole}]"
    config = load_yaml(f"cell:\n  region: 0, 0, .5, 1\n  cameras: {cameras}")
    # The override checks that the regions survive a second validation.
    cell_config = config.with_overrides(plant="other").cell
    regions = [cell_config.get_region(camera) for camera in cell_config.cameras]
    assert regions == [(0, 0, 0.5, 1), (0.5, 0, 1, 1), (0, 0, 1, 1)]


def test_the_tracking_settings_of_a_camera_replace_those_of_the_cell(load_yaml):
    config = load_yaml(
        "cell:\n  zones: {bench: [[0, 1], [0.5, 0], [1, 1]], aisle: whole}\n  masks: [[0, 0, 0.5, 1]]\n"
        "  cameras: [a, {name: b, framing: frame, zones: {}, masks: []}]"
    )
    cell_config = config.with_overrides(plant="other").cell
    inherited, replaced = map(cell_config.get_tracking_options, cell_config.cameras)
    assert (inherited.framing, replaced.framing, replaced.zone_map) == ("auto", "frame", ((), ()))
    assert [zone.name for zone in inherited.zone_map.zones] == ["bench", "aisle"]
    assert inherited.zone_map.masks == (((0, 0), (0.5, 0), (0.5, 1), (0, 1)),)


def test_a_dataset_may_have_as_many_long_names_as_coin(load_yaml):
    names = [f"put the {number:03} of the things on the other" for number in range(778)]
    config = load_yaml("plant: a").adapt_to_dataset(names)
    assert [action.name for action in config.actions] == [*names, "idle"]


def test_relative_paths_are_resolved_against_the_config_directory(load_yaml, tmp_path):
    config = load_yaml("data_dir: store\nmodel: {backbone: ./weights}")
    assert (config.data_dir, config.model.backbone) == (tmp_path / "store", str(tmp_path / "weights"))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("cell: {bufer_mb: 5}", "`cell.bufer_mb` is not a setting. Did you mean `buffer_mb`?"),
        ("actions: [{id: a, nmae: b}]", "`actions.1.nmae` is not a setting. Did you mean `name`?"),
        ("zzz: 1", "Use one of: plant, actions"),
        ("broker: {port: 99999}", "`broker.port` should be less than or equal to 65535, not '99999'"),
        ("broker: {host: mqtt..local}", "`broker.host` must be a host name"),
        ("broker: {host: 'mqtt.local:1883'}", "without a scheme or a port"),
        ("broker: {ca_file: ca.pem}", "only for a broker with `external: true`"),
        ("night: {window: 10pm-6am}", "such as 22:00-06:00"),
        ("night: {window: 22:00-22:00}", "at least 10 minutes"),
        ("night: {time_zone: Berlin}", "such as Europe/Berlin"),
        ("night: {time_zone: ../../etc/passwd}", "such as Europe/Berlin"),
        (f"actions: {[f'{number:099}' for number in range(300)]}", "must fit in 55 KB"),
        ("broker: mqtt.local", "`broker` must be a set of `key: value` lines"),
        ("actions: pick, place", "`actions` must be a list"),
        ("actions: [Pick up, {id: a, name: pick_up}]", "must not hold 'pick up' twice"),
        (
            "cell: {region: [0, 0, 640, 480]}",
            "`cell.region` must be left, top, right and bottom as fractions",
        ),
        ("cell: {cameras: [{name: a, regoin: whole}]}", "Did you mean `region`?"),
        ("actions: [unknown]", "must not hold 'unknown'"),
        ("cell: {cameras: [left-1]}", "`cell.cameras.1.name` must start with a letter"),
        ("cell: {cameras: [a, a]}", "must not hold 'a' twice"),
        ("cell: {cameras: [a, {name: b, image_topic: a/image}]}", "must not hold 'a/image' twice"),
        ("cell: {cameras: [{name: a, image_topic: /my camera}]}", "must be a ROS topic name"),
        ("cell: {cameras: [{name: a, topic: /x}]}", "Did you mean `image_topic`?"),
        ("cell: {zones: {bench: [0, 0, 640, 480]}}", "`cell.zones.bench` must be [left, top, right, bottom]"),
        ("cell: {zones: {bench: [[0, 0], [1, 1]]}}", "`cell.zones.bench` must be"),
        ("cell: {zones: {bench: [[0, 0], [0.5, 0.5], [1, 1]]}}", "`cell.zones.bench` must be"),
        ("cell: {zones: {bench: [[0, 0], [1], [1, 1]]}}", "`cell.zones.bench` must be"),
        ("cell: {zones: {bench: {left: 0}}}", "`cell.zones.bench` must be"),
        ("cell: {zones: [[0, 0, 1, 1]]}", "`cell.zones` must be a set of `name: value` lines"),
        ("cell: {masks: [0, 0, 1, 1]}", "`cell.masks.1` must be [left, top, right, bottom]"),
        ("cell: {masks: [[[0, 0], [1, 0], [nan, 1]]]}", "`cell.masks.1` must be"),
        ("cell: {cameras: [{name: a, masks: [[1, 0, 0, 1]]}]}", "`cell.cameras.1.masks.1` must be"),
        ("cell: {framing: crop}", "`cell.framing` should be 'auto', 'people' or 'frame'"),
        ("cell: {max_people: 0}", "`cell.max_people` should be greater than or equal to 1"),
        ("cell: {cameras: [a, b], detections_topic: /boxes}", "must be set for each camera"),
        ("cell: {precision: bf16}", "`cell.precision` should be 'auto', 'int8', 'fp16' or 'fp32'"),
        ("cell: {keep_unlabeled_days: null}", "Did you mean `keep_unlabelled_days`?"),
        ("night: {round_deadline_s: 1e308}", "`night.round_deadline_s` should be less than"),
        ("night: {settle_s: 1e308}", "`night.settle_s` should be less than"),
        (f"night: {{min_cells: {10**30}}}", "`night.min_cells` should be less than"),
        ('actions: ["\\e[2Jpick"]', "must not hold a control character, as '\\x1b[2Jpick' does"),
        ('actions: [{id: "a\\0", name: b}]', "control character"),
        ('actions: ["pick\\nup"]', "control character"),
        ('actions: ["pick\\u202eup"]', "control character"),
        ('actions: ["pick\\uffff"]', "control character"),
        ("plant: a/#", "`plant` must start with a letter"),
        ("night: {recipe: best}", "must be one of default, head"),
        ("plant: a\nplant: b", "line 2: plant is set twice"),
        ("cell:\n\tbuffer_mb: 1", "line 2"),
        ("", "has no settings"),
        ("- a", "the file must be a set of"),
        (VALID_YAML.encode("cp1252"), "Save it as UTF-8"),
        pytest.param("[" * 5000, "nested over 20 deep", id="deep"),
        pytest.param("#" * 300_000, "too large", id="large"),
    ],
)
def test_an_invalid_config_error_names_the_file_and_the_cause(load_yaml, content, expected_message):
    with pytest.raises(ConfigError, match=r"plant\.yaml") as error_info:
        load_yaml(content)
    assert expected_message in str(error_info.value)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"recipe": "paper", "rounds": 0}, "at least 1"),
        ({"recipe": "lstm", "rounds": 0}, "at least 1"),
        ({"min_cells": 3, "cells_per_round": 2}, "not be below"),
    ],
)
def test_settings_that_prevent_all_training_are_rejected(config, overrides, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        config.with_overrides(night=overrides)


def test_a_cell_name_cannot_escape_the_data_directory(load_yaml):
    with pytest.raises(InvalidArgumentError, match="must start with a letter"):
        load_yaml(VALID_YAML).get_cell_directory("../other")
