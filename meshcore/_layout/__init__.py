"""Rank arithmetic in sizes and strides. It needs no torch."""
