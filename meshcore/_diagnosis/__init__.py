"""Who waits for whom. It needs a store and a source of call counts, and no world."""
