"""Distances between all rows of two matrices, tiled as a matrix product with the multiply-add replaced."""
