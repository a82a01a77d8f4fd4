"""The PyTorch definitions of the networks. The tracker does not import these modules, or PyTorch, by default."""
