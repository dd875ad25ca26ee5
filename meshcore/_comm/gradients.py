"""The warning that a call is left out of autograd."""

import warnings

_warned = False

_MESSAGE = (
    "Gradients do not flow through comm().{0}, but its tensor is part of an autograd graph. "
    "Pass t.detach() if you want none. To differentiate through a collective, use "
    "torch.distributed._functional_collectives, as in all_reduce(t, 'sum', mesh.get_group(dim)). "
    "This warning is given once."
)


def warn_once(operation: str, filename: str, line: int) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn_explicit(_MESSAGE.format(operation), UserWarning, filename, line)
