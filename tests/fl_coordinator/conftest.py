from contextlib import closing

import pytest

from cefhri.config.settings import Config
from dev_support.fake_plant import FakePlant
from dev_support.mqtt_fake_plant import MqttFakePlant
from fl_coordinator.transport.network import find_free_port


@pytest.fixture
def config(tmp_path):
    """A config without a backbone, which these tests do not need."""
    return Config(data_dir=tmp_path, broker={"port": find_free_port()})


@pytest.fixture
def plant(config):
    """A running coordinator on the in-memory broker, with no clients yet."""
    plant = FakePlant(config)
    plant.restart_coordinator()
    return plant


@pytest.fixture
def mqtt_plant(config):
    """A running coordinator on a real Mosquitto, with no clients yet."""
    with closing(MqttFakePlant(config)) as plant:
        plant.broker.start()
        plant.restart_coordinator(debounce_s=5)
        yield plant
