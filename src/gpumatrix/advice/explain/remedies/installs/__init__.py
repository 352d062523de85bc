"""Fixes for an installer that finds no release or no wheel for the machine."""
