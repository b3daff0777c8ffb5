"""Large host results reuse memory, and never memory that is still in use."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import ck_py as ck
from ck_py._arrays.pool import Pool
from ck_py._native import forget_plans

LARGE = 1 << 20  # f32 elements


def filled(torch, value):
    return ck.l1_norm_backward(value, torch.ones(LARGE))


def test_a_freed_result_is_the_next_one(torch):
    first = filled(torch, 1)
    address = first.data_ptr()
    assert address % 64 == 0
    assert first._base is None
    del first
    in_between = torch.empty(LARGE)
    assert filled(torch, 2).data_ptr() == address != in_between.data_ptr()


@pytest.mark.parametrize("holder", ["view", "detached", "storage", "numpy", "dlpack", "graph"])
def test_whatever_shares_a_result_keeps_it_whole(torch, holder):
    weight = torch.ones(LARGE, requires_grad=True)
    hold, read = {
        "view": (lambda y: y[1:], lambda held: held),
        "detached": (torch.Tensor.detach, lambda held: held),
        "storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
        "numpy": (torch.Tensor.numpy, lambda held: held),
        "dlpack": (torch.Tensor.__dlpack__, torch.from_dlpack),
        "graph": (lambda y: (y * weight).sum(), lambda held: torch.autograd.grad(held, weight)[0]),
    }[holder]
    held = hold(filled(torch, 1))
    later = [filled(torch, 2) for _ in range(3)]
    assert (read(held) == 1).all()
    assert all((result == 2).all() for result in later)


def test_threads_never_share_a_block():
    pool = Pool(limit=3000)

    def borrow(value):
        for _ in range(2000):
            lent = pool.lend(1000)
            lent[:] = value
            pool.lend(1000)[:] = 255
            assert (lent == value).all()

    with ThreadPoolExecutor(4) as threads:
        [*threads.map(borrow, range(4))]


def test_only_the_newest_blocks_are_kept_up_to_the_limit():
    pool = Pool(limit=2500)
    lent = [pool.lend(size) for size in (1000, 1000, 1000, 3000)]
    blocks = [weakref.ref(array.base) for array in lent]
    while lent:
        del lent[0]
    assert [block() is not None for block in blocks] == [False, True, True, False]
    assert pool.lend(900).base is blocks[2]()
    assert pool.lend(500).base.size < 1000
    assert pool.lend(1001).size == 1001


def test_without_the_pool_a_result_can_grow(torch, monkeypatch):
    with pytest.raises(RuntimeError, match="not resizable"):
        filled(torch, 1).resize_(2 * LARGE)
    monkeypatch.setenv("CK_PY_NO_POOL", "1")
    forget_plans()
    try:
        assert (filled(torch, 1).resize_(2 * LARGE)[:LARGE] == 1).all()
    finally:
        forget_plans()
