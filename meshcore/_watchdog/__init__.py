"""The watchdog: a recorder in each rank, and a monitor process on each host that reads it."""
