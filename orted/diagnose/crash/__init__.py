"""Where a rank crashed: from the backtrace that it printed, from its tracer, or from its core."""
