"""Moving removable duplicates into a directory, and back. docs/quarantine.md has the protocol."""
