"""Threads, time, settings and formatting, which every layer uses."""
