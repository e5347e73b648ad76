import pytest

from tests.controller.simulation import Simulation


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path, monkeypatch)
    yield simulation
    simulation.close()
