"""Deciding how two images relate, from arrays alone and without a database."""
