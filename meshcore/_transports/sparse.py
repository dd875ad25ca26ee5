"""The sum of sparse tensors: every member gathers all entries, and adds them in the same order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshcore._comm.staging import Staging, as_bytes


class SparseSum(Staging):
    """This takes several all-gathers, because the first gives the sizes of the later ones."""

    def __init__(self, t: Tensor, size: int) -> None:
        self._t, self._size = t, size
        self.inference = t.is_inference() or torch.is_inference_mode_enabled()
        self.step = ("all_reduce",)

    def run(self, issue: Callable[..., Any]) -> None:
        with torch.inference_mode(self.inference), torch.no_grad():
            own = self._t.coalesce()
            indices, values = own.indices().T, own.values()
            counts = self._gather_counts(issue, own)
            all_indices = self._gather_rows(issue, indices, counts)
            all_values = self._gather_rows(issue, values, counts)
            total = torch.sparse_coo_tensor(
                all_indices.T, all_values, own.shape, check_invariants=False
            )
            self._t.copy_(total.coalesce())

    def _gather_counts(self, issue: Callable[..., Any], own: Tensor) -> list[int]:
        kind = hash((*own.shape, own.sparse_dim(), own.itemsize))
        summary = torch.tensor([[len(own.values()), kind]], device=own.device)
        counts, kinds = self._gather_rows(issue, summary, [1] * self._size).T.tolist()
        if len(set(kinds)) > 1:
            raise RuntimeError("the members' sparse tensors differ in shape or dtype")
        return list(counts)

    def _gather_rows(self, issue: Callable[..., Any], rows: Tensor, counts: list[int]) -> Tensor:
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        whole = rows.new_empty(self._size, *padded.shape)
        if padded.numel():
            issue("all_gather", as_bytes(whole.view(-1)), as_bytes(padded.view(-1)))
            self.later(whole, lambda done: padded)  # A device may still be using both.
        return torch.cat([part[:count] for part, count in zip(whole, counts, strict=True)])
