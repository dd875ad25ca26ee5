"""How a process ends."""

import sys

#: The exit code with which meshcore ends a stuck process: `EX_TEMPFAIL` of sysexits.h.
ABORT_CODE = 75


def uncaught_exception() -> BaseException | None:
    """Python leaves it in `sys.last_value`, where pytest and IPython also leave caught ones."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None:
        return None
    outermost = error.__traceback__.tb_frame
    is_script = outermost.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if is_script and outermost.f_back is None else None
