"""What the process works with: cores, memory, files, a lock, and a hook for instruments."""
