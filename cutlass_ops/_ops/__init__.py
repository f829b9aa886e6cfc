"""A module for each op: its function, its fake kernel and its derivative."""
