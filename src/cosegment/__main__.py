"""Entry point of the `cosegment` program. It owns its process, so it may tune the interpreter."""

import atexit
import gc
import sys
import threading

# Seconds without garbage collection at startup, when imports create half a million long-lived objects.
GC_START_DELAY_SECONDS = 3
# Allocations between collections. A collection pauses all threads, and arrays rarely need one to be freed.
GC_ALLOCATION_THRESHOLD = 50_000
# With the default interval, a worker thread that returns from a kernel waits up to 5 ms for the GIL.
GIL_SWITCH_INTERVAL_SECONDS = 0.0005


def program() -> None:
    """Tune the garbage collector and the GIL switch interval, then run the command line."""
    gc.set_threshold(0)
    timer = threading.Timer(GC_START_DELAY_SECONDS, _enable_garbage_collection)
    timer.daemon = True
    timer.start()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    atexit.register(gc.freeze)  # Skips the collections at exit, which take a third of a second.

    from cosegment.cli.commands import main

    main(prog_name="cosegment")


def _enable_garbage_collection() -> None:
    """Collect only the objects that are created from now on."""
    gc.freeze()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)


if __name__ == "__main__":
    program()
