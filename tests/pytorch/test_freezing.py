"""Packed weights never go stale, and changing them does not compile without end."""

import ctypes
import gc
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from relaxkit.integrations.torch import freezing, pages, snapshots
from tests.pytorch.support import Watch, assert_same

SIZE = 20_000  # Some whole pages, and parts of two more.


@pytest.fixture(params=["all", "no userfaultfd", "neither"])
def kernel(request, monkeypatch):
    """As on a host, in a container, and on another system."""
    for name in {"all": [], "no userfaultfd": ["faults"], "neither": ["faults", "pagemap"]}[request.param]:
        monkeypatch.setattr(pages._kernel(), name, -1)


def snapshot_of(weight):
    snapshot = snapshots.Snapshot({0: weight}, None)
    assert snapshot.is_current([weight])
    return snapshot


def mapped(path, shared=False):
    torch.rand(SIZE).numpy().tofile(path)
    return torch.from_file(str(path), shared, SIZE)


MEMORY = {
    "own": lambda path: torch.rand(SIZE),
    "small": lambda path: torch.rand(5),
    "strided": lambda path: torch.rand(2 * SIZE)[1::2],
    "inference": torch.inference_mode()(lambda path: torch.rand(SIZE)),
    "numpy": lambda path: torch.from_numpy(np.ones(100 * SIZE, np.float32)),  # On huge pages.
    "untouched": lambda path: torch.from_numpy(np.zeros(500 * SIZE, np.float32))[: 100 * SIZE],
    "shared": lambda path: torch.rand(SIZE).share_memory_(),
    "checkpoint": mapped,
}


@pytest.mark.parametrize("memory", MEMORY)
def test_one_element_written_through_a_pointer(kernel, memory, tmp_path):
    weight = MEMORY[memory](tmp_path / "weights")
    address = weight.data_ptr()
    for index in (len(weight) // 2, 0, len(weight) - 1):
        snapshot = snapshot_of(weight)
        ctypes.c_float.from_address(address + 4 * index * weight.stride(0)).value = 7
        assert not snapshot.is_current([weight]) and not snapshot.is_current([weight])


def test_a_system_call_writes_a_weight(kernel, tmp_path):
    snapshot = snapshot_of(weight := torch.rand(SIZE))
    (tmp_path / "new").write_bytes(b"\1" * 64)
    with (tmp_path / "new").open("rb", buffering=0) as file:
        assert file.readinto(weight.numpy()[SIZE // 2 :]) == 64
    assert not snapshot.is_current([weight])


@pytest.mark.parametrize("shared", [False, True])
def test_the_mapped_file_is_written(kernel, shared, tmp_path):
    snapshot = snapshot_of(weight := mapped(tmp_path / "weights", shared))
    with (tmp_path / "weights").open("r+b") as file:
        file.seek(2 * SIZE)
        file.write(np.float32(7).tobytes())
    assert weight[SIZE // 2] == 7 and not snapshot.is_current([weight])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_sees_its_own_writes_and_its_parent_the_shared_ones(kernel):
    weights = [torch.rand(SIZE), torch.rand(SIZE).share_memory_()]
    own, shared = map(snapshot_of, weights)
    if not (child := os.fork()):
        try:
            before = own.is_current(weights)
            for weight in weights:
                weight.numpy()[SIZE // 2] = 7
            os._exit(0 if before and not own.is_current(weights) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert own.is_current(weights) and not shared.is_current(weights[1:])


def test_snapshots_of_the_same_memory_hide_nothing_from_each_other(kernel):
    weight = torch.rand(SIZE)
    first, part = snapshot_of(weight), snapshot_of(weight[100:-5000])
    weight[SIZE // 2] = 7
    second = snapshot_of(weight)
    assert not first.is_current([weight]) and not part.is_current([weight[100:-5000]])
    del first, part
    assert second.is_current([weight])
    weight[SIZE // 2] = 8
    assert not second.is_current([weight])


def test_writing_the_same_bits_is_no_change(kernel):
    snapshot = snapshot_of(weight := torch.full([SIZE], torch.nan))
    assert snapshot.is_current([weight.copy_(weight.clone())])


def test_untouched_pages_are_not_read():
    if pages._kernel().faults < 0:
        pytest.skip("this system cannot watch pages")
    snapshot = snapshot_of(weight := torch.rand(SIZE))
    (part,) = snapshot._parts
    with mock.patch.object(snapshots, "hashlib", None):
        assert weight.sum() and snapshot.is_current([weight]) and len(part._body) > 3 * SIZE


def test_weights_on_a_gpu_are_compared_by_their_bits():
    weights = [torch.zeros(3, 5).T, torch.tensor(torch.nan).half(), torch.ones(3).bool()]
    batch = snapshots._OnGpu([0, 1, 2], weights)
    assert batch.is_current(weights, None)
    weights[0][1, 2] = -0.0
    assert not batch.is_current(weights, None)


class Adder:
    """Stands for a graph that sums its weights, and notes which of them each compile packs."""

    def __init__(self, freeze=False):
        self.compiles, self._programs = [], freezing.Programs([0, 1], self._compile, freeze)

    def _compile(self, packed):
        self.compiles.append(sorted(packed))
        return lambda *weights: sum(packed.get(place, x).sum() for place, x in enumerate(weights))

    def check(self, weights, times=1):
        for _ in range(times):
            self.last = self._programs.for_call(weights)
            assert self.last(*weights) == sum(x.sum() for x in weights)


def fresh():
    return [torch.rand(100), torch.rand(3)]


@pytest.mark.parametrize("replaced", [False, True])
def test_weights_that_keep_changing_are_inputs_until_they_rest(replaced):
    adder, weights = Adder(), fresh()
    for _ in range(200):
        weights[0] = weights[0] + 1 if replaced else weights[0].add_(1)
        adder.check(weights, 3)
    assert adder.compiles == [[0, 1], [0, 1], []]
    adder.check(weights, 70)
    assert adder.compiles[3:] == [[0, 1]]


def test_one_restless_buffer_leaves_the_others_packed():
    adder, weights = Adder(), fresh()
    for _ in range(200):
        adder.check([weights[0], weights[1].add_(1)])
    assert adder.compiles == [[0, 1], [0, 1], [], [0]]


def test_only_a_few_modules_get_programs_and_each_goes_with_its_module():
    adder, modules = Adder(), [fresh() for _ in range(9)]
    for place in [*range(9), *range(9), 0]:
        adder.check(modules[place])
    assert adder.compiles == [[0, 1]] * 4 + [[]]
    program = weakref.ref(adder.last)
    del modules[0], adder.last
    gc.collect(0)
    assert program() is None


@pytest.mark.parametrize("freeze", [False, True])
def test_only_freeze_packs_without_room(freeze, monkeypatch):
    monkeypatch.setattr(freezing.memory, "room", lambda: 1000)
    (adder := Adder(freeze)).check(fresh(), 2)
    assert adder.compiles == [[0, 1] if freeze else []]


def stepped(net, x, optimizer, **options):
    with torch.enable_grad():
        net(x).sum().backward()
    optimizer(net.parameters(), 0.1, **options).step()


def doubled(net):
    return {name: 2 * tensor for name, tensor in net.state_dict().items()}


# Each is given the module, an input, and a NumPy view of the first weight that is older than the compile.
CHANGES = {
    "fused": lambda net, x, view: stepped(net, x, torch.optim.AdamW, fused=True),
    "statistics": lambda net, x, view: (net.train()(x), net.eval()),
    "older view": lambda net, x, view: np.put(view, view.size // 2, 7),
    "foreach": lambda net, x, view: stepped(net, x, torch.optim.SGD, foreach=True),
    "data": lambda net, x, view: net[0].weight.data.mul_(2),
    "new data": lambda net, x, view: setattr(net[0].weight, "data", net[0].weight * 2),
    "numpy": lambda net, x, view: net[0].bias.detach().numpy().fill(7),
    "dlpack": lambda net, x, view: np.from_dlpack(net[0].weight.detach())[40].fill(7),
    "state": lambda net, x, view: net.load_state_dict(doubled(net)),
    "assigned state": lambda net, x, view: net.load_state_dict(doubled(net), assign=True),
    "parameter": lambda net, x, view: setattr(net[0], "bias", nn.Parameter(net[0].bias + 1)),
    "shared": lambda net, x, view: net.share_memory()[0].weight.data.neg_(),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("freeze", [None, True])
@pytest.mark.parametrize("change", CHANGES)
def test_results_follow_a_change(change, freeze):
    net, x = nn.Sequential(nn.Linear(96, 80), nn.BatchNorm1d(80)).eval(), torch.randn(4, 96)
    view = net[0].weight.detach().numpy()
    fast = torch.compile(net, backend="relaxkit", options={"freeze": freeze, "strict": True})
    with torch.no_grad(), Watch() as watch:
        assert_same(before := fast(x), net(x))
        CHANGES[change](net, x, view)
        assert not torch.allclose(before, net(x), atol=1e-2)
        assert_same(fast(x), net(x))
    assert [len(model.inputs) for model in watch.models] == [1, 1]
