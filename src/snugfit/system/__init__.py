"""The host: its memory, cores, container limits and forks."""
