"""Scoring runs against ground truth, and reporting on them."""
