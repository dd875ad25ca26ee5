"""The interface that backends implement. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from meshcore.backend._backend import CONTRACT_VERSION, Backend, GroupSpec, NativeBackend, Options
from meshcore.backend._composite import CompositeBackend, ConnectPart
from meshcore.backend._transport import Transport
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore.backend._stream_transport import StreamTransport
else:
    import lazy_loader

    __getattr__, _, _ = lazy_loader.attach(__name__, [], {"_stream_transport": ["StreamTransport"]})

__all__ = [
    "CONTRACT_VERSION",
    "Backend",
    "CompositeBackend",
    "ConnectPart",
    "GroupSpec",
    "MeshError",
    "NativeBackend",
    "Options",
    "StreamTransport",
    "Transport",
]

Options.__module__ = __name__  # Pickles name it, and the files in this package may change.
