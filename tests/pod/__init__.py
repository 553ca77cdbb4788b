"""One server's life: admission, faults, moves, signals and shutdown."""
