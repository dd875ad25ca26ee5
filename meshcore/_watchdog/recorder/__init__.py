"""The part of the watchdog that runs in a rank. It writes the call log and answers the monitor."""
