"""The tile language in Python. docs/language.md is its reference.

kernel.py runs a function, which rewrite.py has prepared, on the stand-ins of array.py and tile.py. They record ops through
the C++ builder. What a trace assumed is checked at each call: sizes by launch.py, and Python's state by snapshot.py.
"""
