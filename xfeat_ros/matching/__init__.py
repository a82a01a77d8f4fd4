"""From two sets of features to sub-pixel correspondences."""
