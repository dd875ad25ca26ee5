"""`DeviceMesh`: a layout seen from one rank of a world."""
