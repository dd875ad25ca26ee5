"""The warning that gradients do not flow through a call."""

_warned = False

_MESSAGE = (
    "Gradients do not flow through comm().{0}, but its tensor is part of an autograd graph. "
    "Pass t.detach() if you want none. To differentiate through a collective, use "
    "torch.distributed._functional_collectives, as in all_reduce(t, 'sum', mesh.get_group(dim)). "
    "This warning is given once."
)


def take_warning(operation: str) -> str | None:
    """The warning's text on the first call in this process, and None after that."""
    global _warned
    if _warned:
        return None
    _warned = True
    return _MESSAGE.format(operation)
