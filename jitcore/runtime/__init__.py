"""What happens on each call: the cache, its entries, the autograd node and the module wrapper."""
