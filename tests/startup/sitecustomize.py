"""`make test` puts this on the path. Its many short processes would spend much of their time collecting garbage."""

from vicl.core.gc_tuning import configure_gc

configure_gc()
