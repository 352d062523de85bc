"""Fixes for a shared library of CUDA, cuDNN or TensorRT that is missing, or is from another release."""
