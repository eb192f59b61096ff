import torch

from farspan.kernels.cpu.runtime.memory import new_result

ROWS = 9 << 10  # of 4 KiB: more than malloc reuses


def test_a_large_result_is_reused_only_when_its_last_view_is_gone():
    first = new_result(ROWS, 1024)
    start, view = first.data_ptr(), first[-1].fill_(1)
    del first
    second = new_result(ROWS, 1024).fill_(2)
    assert second.data_ptr() != start and (view == 1).all()
    del view
    assert new_result(ROWS - 1, 1024, dtype=torch.int32).data_ptr() == start


def test_a_spare_that_is_too_small_is_not_used():
    new_result(ROWS, 1024)
    assert new_result(2 * ROWS, 1024).fill_(1)[-1, -1] == 1
