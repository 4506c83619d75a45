"""Planning and executing searches over the indexes that the engine reads."""
