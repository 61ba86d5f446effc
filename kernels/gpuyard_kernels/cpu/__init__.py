"""What every CPU kernel shares: compiling, threads and vector instructions."""
