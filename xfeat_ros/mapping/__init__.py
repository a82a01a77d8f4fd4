"""The local map, and the mapper that writes it."""
