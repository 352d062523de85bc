"""Fixes that are computed from a failure's facts, the catalog and the tables that were read from wheels.

Each sub-package has one subject. The modules beside them hold what all of them share: the commands for torch
(`stacks`), the words for other packages (`projects`) and the machine's CUDA (`toolkits`).
"""
