"""Watching every torch group in the process, and naming the rank at fault while the job runs."""
