"""What a world owns, and how it starts and ends."""
