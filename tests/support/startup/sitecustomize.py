"""A third of a short torch program's time goes to collecting garbage, in imports and at exit."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
