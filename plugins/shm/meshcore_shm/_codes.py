"""The C code's enums, in the same order."""

import torch

OPERATIONS = (
    *("barrier", "broadcast", "all_reduce", "reduce", "all_gather", "gather"),
    *("reduce_scatter", "scatter", "all_to_all"),
)
DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
OPS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")

#: The value for no root, no dtype, no reduction, or any member.
NONE = -1

REDUCTIONS = {
    dtype: {op: row * len(OPS) + column for column, op in enumerate(OPS)}
    for row, dtype in enumerate(DTYPES)
}
