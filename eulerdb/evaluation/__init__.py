"""Scoring each feature on a user's labelled items."""
