"""The numbers that the C code knows things by, in the order of its enums."""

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

#: Stands for no root, no dtype, no reduction, and any member.
NONE = -1

REDUCTIONS = {
    dtype: {op: row * len(OPS) + column for column, op in enumerate(OPS)}
    for row, dtype in enumerate(DTYPES)
}
