"""Every way to call torch.distributed, on the transports and on Gloo."""

import pytest

from integration.transports.like_gloo import (
    beyond_gloo,
    collectives,
    functional,
    groups,
    messages,
    methods,
)
from integration.transports.like_gloo.runner import differing

pytestmark = [pytest.mark.bridge, pytest.mark.shm]

_MODULES = (collectives, methods, functional, beyond_gloo, messages, groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "size"),
    [
        pytest.param(module, size, id=f"{module.__name__.split('.')[-1]}-{size}")
        for module in _MODULES
        for size in sorted({size for form in module.FORMS for size in form.sizes})
    ],
)
def test_the_cases_behave_as_on_gloo(module, size, tmp_path):
    if report := differing(module, size, tmp_path):
        pytest.fail(report, pytrace=False)
