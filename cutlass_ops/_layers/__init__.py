"""The layers, each of which is several products with one derivative."""
