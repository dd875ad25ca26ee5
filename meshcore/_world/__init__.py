"""`World`: rendezvous, agreement, device choice, the group cache, diagnosis and teardown."""
