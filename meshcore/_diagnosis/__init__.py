"""Who waits for whom, and who is at fault: one judge and one wording for errors and watchdog."""
