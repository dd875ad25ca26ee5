"""Device meshes for PyTorch, and the communicators under them.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import meshcore`
loads neither torch nor a plugin.
"""

import lazy_loader as _lazy_loader

from meshcore._util.exit_code import wrap_sys_exit as _wrap_sys_exit

__version__ = "0.1.0+src"

__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("errors", "testing")]

_wrap_sys_exit()
