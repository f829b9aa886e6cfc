"""The products, each with its function and its fake kernel."""
