import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from fl_coordinator.server.schedule import TrainingWindow


@pytest.mark.parametrize("seed", range(20))
def test_a_window_opens_once_on_each_date_despite_daylight_saving_time(seed):
    rng = random.Random(seed)
    zone = ZoneInfo(rng.choice(["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "Asia/Tokyo"]))
    start = datetime(2030, 1, 1, rng.choice([0, 1, 2, 22]), rng.choice([0, 30]))
    end = start + timedelta(minutes=rng.choice([20, 30, 60, 480]))
    window = TrainingWindow.parse(f"{start:%H:%M}-{end:%H:%M}", zone)
    wall_time_s = datetime(2030, 1, 1, 12, tzinfo=zone).timestamp()
    dates = []
    for _ in range(365):
        occurrence = window.get_current_or_next(wall_time_s)
        assert occurrence.start < occurrence.training_deadline < occurrence.end
        assert window.get_current_or_next((occurrence.start + occurrence.end) / 2) == occurrence
        dates.append(datetime.fromisoformat(occurrence.name))
        wall_time_s = occurrence.end
    assert dates == [dates[0] + timedelta(days) for days in range(365)]
