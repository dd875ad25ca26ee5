"""Checksums of tensors."""

import pytest
import torch

from meshcore._mesh.checksums import checksums

DTYPES = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex128]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_changed_bit_changes_it(dtype):
    plain = torch.zeros(3, dtype=dtype)
    changed = [plain]
    for bit in range(0, 8 * plain.nbytes, 8 if dtype == torch.bool else 1):
        changed.append(plain.clone())
        changed[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert len(set(checksums(changed))) == len(changed)


def test_order_signs_shape_and_dtype_count():
    t = torch.arange(2**21 + 4.0, dtype=torch.float64)
    halves = torch.cat([t[2**20 : 2**21], t[: 2**20], t[2**21 :]])
    unlike = [t, t.flip(0), halves, -t, t.view(2, -1), t.view(torch.int64)]
    assert len(set(checksums(unlike))) == len(unlike)


def test_the_layout_in_memory_does_not_count():
    t = torch.tensor([[1, 0, float("nan")], [4, 5, 6]])
    alike = [t, t.t().contiguous().t(), t.repeat_interleave(2, 1)[:, ::2], t.to_sparse()]
    assert len(set(checksums(alike))) == 1
    odd = [torch.ones(()), torch.ones(0), torch.ones((), dtype=torch.float64).expand(1)]
    assert len(set(checksums(odd))) == 3
