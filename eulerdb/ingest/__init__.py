"""Writing: finding files, extracting features, storing items, and maintaining the trees."""
