"""Memory is used again only when nobody can still see it."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autodiff.runtime.buffers import allocator, lay_out


def test_a_large_buffer_is_reused_once_it_is_dropped():
    make = allocator((301, 257), (257, 1), torch.float32)
    address = make().data_ptr()
    assert make().data_ptr() == address


def test_a_buffer_is_not_reused_while_a_view_or_its_storage_lives():
    make = allocator((302, 257), (257, 1), torch.float32)
    row, storage, array = make()[3], make().untyped_storage(), make().numpy()
    taken = {row.untyped_storage().data_ptr(), storage.data_ptr(), array.ctypes.data}
    assert len(taken) == 3 and make().data_ptr() not in taken


def test_a_buffer_that_was_resized_or_shared_is_left_alone():
    make = allocator((303, 257), (257, 1), torch.float32)
    make().untyped_storage().resize_(0)
    make().share_memory_()
    fresh = make().fill_(1)
    assert fresh.sum() == 303 * 257 and not fresh.is_shared()


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 9), st.integers(0, 4))))
def test_temporaries_that_live_together_never_overlap(drawn):
    lives = [(size, first, first + length) for size, first, length in drawn]
    offsets, end = lay_out(lives, 100)
    placed = list(zip(offsets, lives, strict=True))
    assert all(100 <= offset and offset + size <= end for offset, (size, _, _) in placed)
    for (a, (a_size, a_first, a_last)), (b, (b_size, b_first, b_last)) in itertools.combinations(
        placed, 2
    ):
        assert a_last < b_first or b_last < a_first or a + a_size <= b or b + b_size <= a


def test_temporaries_that_follow_each_other_share_memory():
    assert len(set(lay_out([(4096, 0, 1), (4096, 2, 3), (1000, 4, 4)], 0)[0])) == 1
