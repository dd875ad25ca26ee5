"""Ranks talking through the store: finding one another, and agreeing."""
