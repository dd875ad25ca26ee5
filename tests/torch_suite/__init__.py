"""The tests that torch ships for its backends, run on meshcore's transports."""
