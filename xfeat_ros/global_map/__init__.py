"""A persistent map, built from tracking results: loop closure, localisation and the map file."""
