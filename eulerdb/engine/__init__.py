"""Transactions over one collection: reading its indexes, writing them, and compacting them."""
