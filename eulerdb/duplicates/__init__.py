"""Grouping a collection's duplicates, and choosing which to keep."""
