"""Finds where two nested structures of tensors and plain values differ."""

import torch

#: Used where Gloo gives no result. It matches every value.
ANYTHING = object()


def snapshot(value):
    """A copy that later communication cannot change."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [snapshot(item) for item in value]
    return value


def differences(found, expected, where=""):
    if expected is ANYTHING:
        return
    if isinstance(expected, dict) and isinstance(found, dict) and found.keys() == expected.keys():
        for key in expected:
            yield from differences(found[key], expected[key], f"{where} {key}".strip())
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif not _same(found, expected):
        yield f"{where} is {_brief(found)}, not {_brief(expected)}"


def _same(found, expected):
    if type(found) is not type(expected) or isinstance(expected, list | dict):
        return False
    if not isinstance(expected, torch.Tensor):
        return found == expected
    if any(getattr(found, name) != getattr(expected, name) for name in ("dtype", "layout")):
        return False
    if expected.is_sparse:
        parts = [
            [t.shape, t.is_coalesced(), t.coalesce().indices(), t.coalesce().values()]
            for t in (found, expected)
        ]
        return not any(differences(*parts))
    if expected.dtype == torch.bool:  # Gloo adds them up as bytes.
        return torch.equal(found.view(torch.uint8) != 0, expected.view(torch.uint8) != 0)
    return torch.equal(found, expected)


def _brief(value):
    if isinstance(value, torch.Tensor):
        kind = f"sparse(coalesced={value.is_coalesced()}) " if value.is_sparse else ""
        first = value.to_dense().flatten()[:6].tolist()
        return f"<{kind}{value.dtype} {list(value.shape)} {first}>"
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"[:200]
    return repr(list(value) if isinstance(value, dict) else value)[:200]
