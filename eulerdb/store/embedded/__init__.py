"""A PostgreSQL server in a directory, which runs while it has clients."""
