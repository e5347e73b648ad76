"""Objects and saves that are rare in a notebook: generators, shards, and those of format 1."""

import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from xla_magic import Checkpoint, UsageError
from xla_magic.checkpoint.contents import objects, tensors
from xla_magic.checkpoint.position import Goal, Level
from xla_magic.checkpoint.storage.directory import Directory
from xla_magic.worker.coordination.peers import Peers


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, random.Random.random),
        (np.random.default_rng, np.random.Generator.random),
        (np.random.RandomState, np.random.RandomState.rand),
        (torch.Generator, lambda generator: torch.rand((), generator=generator)),
    ],
)
def test_a_named_generator_goes_on(tmp_path, make, draw):
    saved = make()
    draw(saved)
    Checkpoint(tmp_path, generator=saved).save()
    expected = draw(saved)
    restored = make()
    Checkpoint(tmp_path, generator=restored)
    assert draw(restored) == expected


def test_a_container_that_was_in_two_places_is_so_again(tmp_path):
    losses = [1.0]
    Checkpoint(tmp_path, state={"all": losses, "latest": losses}).save()
    state = {"all": [], "latest": []}
    Checkpoint(tmp_path, state=state)
    assert state["all"] == [1.0] and state["all"] is state["latest"]


def test_what_format_1_has_by_value_is_restored_in_place_if_it_fits():
    saved = {"net": nn.Linear(1, 1), "same": torch.ones(2), "grown": torch.ones(3)}
    live = {"net": nn.Linear(1, 1), "same": torch.zeros(2), "grown": torch.zeros(2)}
    before = dict(live)
    objects._merge(live, saved, {}, is_format_1=True)
    assert [key for key in live if live[key] is before[key]] == ["net", "same"]
    assert live["net"].bias == saved["net"].bias
    assert live["same"].sum() == 2 and live["grown"].sum() == 3


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_model_of_dtensors_resumes_with_its_optimizer(tmp_path, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    def train(folder, steps):
        model = nn.ParameterList([distribute_tensor(torch.ones(2), mesh, [Shard(0)])])
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for _ in Checkpoint(folder, model=model, optimizer=optimizer).loop(range(steps)):
            model[0].square().sum().backward()
            optimizer.step()
        return model[0].to_local().tolist()

    train(tmp_path / "cut", 1)
    assert train(tmp_path / "cut", 3) == train(tmp_path / "whole", 3)


def test_shards_are_joined_on_other_devices_only_if_all_are_there():
    form = {"shape": [3], "sharding": "{devices=[2]0,1}"}
    shards = {(0,): torch.tensor([1, 2]), (2,): torch.tensor([3])}
    assert tensors.rebuilt(form, shards, torch.device("cpu")).tolist() == [1, 2, 3]
    del shards[2,]
    with pytest.raises(UsageError, match="needs the hosts and devices that it had"):
        tensors.rebuilt(form, shards, torch.device("cpu"))


def test_a_world_of_another_size_reads_the_shards_of_all_hosts(tmp_path):
    """Two hosts with one disk each write a shard, as threads that meet at a barrier."""
    offers = {}
    barrier = threading.Barrier(2, timeout=20)

    def write(rank):
        def exchange(value):
            offers[rank] = value
            barrier.wait()
            everyones = dict(sorted(offers.items()))
            barrier.wait()
            return everyones

        directory = Directory(str(tmp_path))
        directory._site = [0, 1]
        save = objects.Save(b"", {("w", (rank,)): torch.tensor([rank])}, {}, {"objects": ["w"]})
        directory.add(save, types.SimpleNamespace(rank=rank, exchange=exchange), keep=1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(2)))
    pieces = Directory(str(tmp_path)).find_newest(Peers()).pieces
    assert pieces == {("w", (0,)): 0, ("w", (1,)): 1}


@pytest.mark.parametrize(
    ("sharding", "devices"),
    [
        ("{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}", [0, 2, 1, 3]),
        ("{devices=[4,1]<=[4]}", [0, 1, 2, 3]),
        ("{devices=[3,2]<=[2,3]T(1,0)}", [0, 3, 1, 4, 2, 5]),
    ],
)
def test_each_form_of_a_sharding_gives_its_devices(sharding, devices):
    assert tensors._devices(tensors._SHARDING.fullmatch(sharding)) == devices


def test_other_ranks_go_on_from_the_same_share_of_a_pass():
    save = objects.Save(b"", {}, {}, {}, is_own=False)
    goal = Goal(save, [vars(Level([], 8, {}, done=6))], has_same_ranks=False)
    assert goal.fit(0, Level([], 4, {}), is_sequence=False).done == 3
