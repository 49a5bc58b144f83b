"""Run the library notebooks as `nbdev-test` does, in one process.

Each notebook leaves an IPython shell that runs a full garbage collection at exit. With torch loaded, those take longer
than the notebooks do, unless the heap is frozen first.
"""

import gc

from nbdev.test import nbdev_test

gc.set_threshold(50_000)
try:
    nbdev_test.__wrapped__(n_workers=0)
finally:
    gc.freeze()
