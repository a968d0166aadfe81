"""One submitted job in the head: `machine` decides without I/O, and `driver` carries that out."""
