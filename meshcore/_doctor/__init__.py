"""What `meshcore doctor` finds out: about this host, and about a whole allocation."""
