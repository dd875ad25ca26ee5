"""How ranks find one another and agree, through a key-value store."""
