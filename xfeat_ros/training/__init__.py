"""Trains a feature network on warped pairs of images, with XFeat as its teacher."""
