"""Fixes for a build, a driver or a compiler that does not fit the GPU, and for a GPU that is full."""
