"""Distances between all rows of two matrices: a matrix product's tiling, with another step than multiply-add."""
