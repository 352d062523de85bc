"""Fixes for packages whose releases do not fit each other or the code, and for mistakes that look so."""
