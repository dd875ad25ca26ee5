"""What works on Gloo works on every Python transport, with the same results."""
