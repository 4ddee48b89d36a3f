from zoneinfo import ZoneInfo

import pytest

from dev_support.fake_plant import NOON
from fl_coordinator.server.schedule import TrainingWindow


@pytest.fixture
def scheduled_plant(plant):
    """A plant whose window opens in one minute and lasts twenty. Its round timeout is a whole day."""
    plant.epoch = NOON - 60
    window = TrainingWindow.parse("12:00-12:20", ZoneInfo("UTC"))
    plant.restart_coordinator(window=window, round_timeout_s=86_400)
    return plant
