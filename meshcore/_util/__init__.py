"""Threads, time, settings and wording, which every layer uses."""
