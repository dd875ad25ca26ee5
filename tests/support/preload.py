"""What the fork server imports, so that the ranks of a test start in milliseconds."""

import gc
import importlib

for name in (
    *("torch._dynamo", "pytest", "cloudpickle", "hypothesis", "support.ranks", "meshcore.testing"),
    *("meshcore._mesh.mesh", "meshcore._torch.python.group", "meshcore_shm._transport"),
    *("meshcore._transports.connect", "meshcore._comm.messages", "meshcore._comm.objects"),
    *("torch._inductor.compile_fx", "meshcore.elastic", "torch.distributed.tensor.parallel"),
    *("meshcore._transports.composite", "meshcore_two_level._connect"),
    *("meshcore._watchdog.recorder.watcher", "meshcore._watchdog.recorder.registration"),
):
    importlib.import_module(name)
importlib.import_module("meshcore").list_backends()
gc.freeze()  # A rank's collector would otherwise copy every page that it inherits.
gc.set_threshold(700)
