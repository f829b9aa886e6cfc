"""`optimize`, and all that this package knows of transformers."""
