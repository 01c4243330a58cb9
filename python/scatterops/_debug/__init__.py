"""Tools that check and time the operations: SCATTEROPS_CHECK, its tolerances, and timers."""
