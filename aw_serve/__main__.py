import gc
import os
import signal
import sys


def main() -> None:
    if not sys.argv[1:]:
        # A replica holds no work before it starts or after it drains. As PID 1 it would ignore SIGTERM by default.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        signal.signal(signal.SIGHUP, lambda *_: None)  # There are no packs to reload yet.
    # Imported objects live for good, so garbage collections would only slow the start.
    gc.disable()
    from aw_serve import cli

    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
