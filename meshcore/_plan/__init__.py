"""What `meshcore plan` works out and draws, without torch."""
