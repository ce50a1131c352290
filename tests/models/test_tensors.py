"""PyTorch's tensors cross out of band, and keep what plain pickle keeps."""

import copy
import pickle
import warnings

import pytest

from support import jobs
from support.scripts import run_script
from yatta._wire import pickling, shared_buffers, values
from yatta._wire.shared_buffers import LARGE_BYTES

torch = pytest.importorskip("torch")

DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
UNQUANTIZED = sorted((each for each in DTYPES if not str(each).startswith("torch.q")), key=str)
each_size = pytest.mark.parametrize("side", [4, 1024], ids=["small", "large"])


def cross(value, max_bytes=2**30):
    return values.unpack(values.pack(value, max_bytes))


def square(side):
    return torch.arange(float(side * side)).reshape(side, side).clone()


@each_size
@pytest.mark.parametrize("dtype", UNQUANTIZED, ids=str)
def test_every_dtype_keeps_its_bits(dtype, side):
    bits = torch.randint(2, (side, 256), dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):  # some are experimental
        arrived = cross(bits.view(dtype))
    assert arrived.dtype is dtype
    assert arrived.view(torch.uint8).equal(bits)


VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "rows": lambda t: t[1:3],
    "stepped": lambda t: t[:, 1::2],
    "expanded": lambda t: t[1].expand(3, -1),
    "overlapping": lambda t: t.flatten().unfold(0, 3, 2),
    "scalar": lambda t: t[1, 1],
    "empty": lambda t: t[2:2],
    "no storage": lambda t: torch.empty(3, 0, 2),
    "channels last": lambda t: t.view(1, 4, 2, -1).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda t: (t * 1j).conj(),
    "negative": lambda t: (t * 1j).conj().imag,
    "leaf": lambda t: t.requires_grad_(),
    "computed": lambda t: t.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
    "frozen parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
}


def facts(t):
    return type(t), t.shape, t.stride(), t.requires_grad, t.is_leaf, t.is_conj(), vars(t)


@each_size
@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_arrives_as_with_plain_pickle(view, side):
    tensor = VIEWS[view](square(side))
    tensor.label = ["kept"]
    expected = pickle.loads(pickle.dumps(tensor))
    for arrived in (cross(tensor), pickle.loads(pickling.dumps(tensor))):
        assert facts(arrived) == facts(expected)
        assert arrived.equal(expected)


@pytest.mark.parametrize("view", ["whole", "transposed", "computed", "parameter"])
def test_the_bytes_go_out_of_band(view):
    pickled, memory = shared_buffers.sections_of(values.pack(VIEWS[view](square(1024)), 2**30))
    assert len(pickled) < 1024
    assert len(memory) == 4 * 2**20


def test_a_view_does_not_bring_its_whole_storage():
    matrix = square(1024)
    for view in (matrix[5], matrix[:, 5], matrix[5].expand(1024, -1)):
        assert cross(view, max_bytes=8192).equal(view)


@each_size
def test_each_tensor_is_writable_and_isolated(side):
    tensor = square(side)
    packed = values.pack((tensor, tensor, tensor[:]), 2**30)
    tensor.zero_()
    first, same, view = values.unpack(packed)
    assert first is same
    assert first.add_(1).detach_().equal(square(side) + 1)
    assert view.equal(square(side))
    assert values.unpack(packed)[0].equal(square(side))
    assert copy.deepcopy(view).share_memory_().equal(view)


@pytest.mark.parametrize("length", [0, LARGE_BYTES // 4 - 1])
def test_a_small_tensor_can_grow(length):
    assert cross(torch.ones(length)).resize_(LARGE_BYTES)[:length].sum() == length


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
def test_other_kinds_are_left_to_pytorch():
    dense = square(4)
    assert cross(dense.to_sparse()).to_dense().equal(dense)
    assert cross(dense.to_sparse_csr()).to_dense().equal(dense)
    assert cross(torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)).dequantize().equal(dense)
    assert cross(torch.nested.nested_tensor([dense[0], dense[1, :2]]))[1].equal(dense[1, :2])
    assert cross(dense.to("meta")).is_meta
    assert type(cross(dense.as_subclass(Tagged))) is Tagged


def test_a_shrunken_storage_is_not_read_past_its_end():
    tensor = square(1024)
    tensor.untyped_storage().resize_(4)
    assert len(values.pack(tensor, 2**30)) < 1024


async def test_a_model_goes_to_a_worker_and_back_and_still_learns(start):
    runtime = await start()
    model, batch = torch.nn.Linear(512, 512), torch.ones(2, 512)
    echoed = await runtime.run(jobs.echo, model)
    assert echoed(batch).allclose(model(batch), atol=1e-5)
    echoed(batch).sum().backward()
    assert (echoed.weight.grad == 2).all()


WITHOUT_NUMPY = """
    import asyncio, sys, warnings, yatta
    sys.modules["numpy"] = None
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")

    def has_torch(_):
        return "torch" in sys.modules

    def make():
        import torch
        return torch.ones(2**20, dtype=torch.bfloat16)

    async def main():
        async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
            assert not await runtime.run(has_torch, range(3)) and not has_torch(None)
            assert (await runtime.run(make)).equal(make())

    if __name__ == "__main__":
        asyncio.run(main())
"""


def test_numpy_is_not_needed_and_pytorch_is_imported_only_for_a_tensor(tmp_path):
    result = run_script(tmp_path, WITHOUT_NUMPY)
    assert result.returncode == 0, result.stderr


def test_a_load_on_the_loop_is_told_of_the_import(monkeypatch):
    pickled = pickling.dumps(square(2))
    monkeypatch.delitem(pickling.sys.modules, "torch")
    with pytest.raises(pickling.ImportNeeded, match="torch"):
        pickling.loads_without_importing(pickled)
