"""The entry point of the command line."""

import os
import signal


def main() -> None:
    """Import and run the command line, exiting quietly on Ctrl-C."""
    # The imports take a second. Ctrl-C within them would print a traceback, and there is nothing to clean up yet.
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
    from gpullm import cli

    signal.signal(signal.SIGINT, previous)
    try:
        cli.main()
    except KeyboardInterrupt:  # outside a command, which handles its own
        raise SystemExit(128 + signal.SIGINT) from None


if __name__ == "__main__":
    main()
