"""Transforms, covariances, lens models and the camera rig. Kernels can call each formula."""
