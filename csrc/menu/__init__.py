"""The list of kernels and the generator of their instantiations. Standard library only."""
