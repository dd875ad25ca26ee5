"""`DeviceMesh`: a grid of ranks as one rank sees it, with that rank's groups."""
