"""The tile language in Python. docs/language.md is its reference.

kernel.py runs a function, which exits.py and rewrite.py have prepared, on the stand-ins of array.py and tile.py. They
record ops through the C++ builder, which holds the rules for edges and axes. Each call checks what a trace assumed:
sizes by launch.py, and Python's state by snapshot.py.
"""
