"""Products with packed weights: a kernel for each size of batch, and the choice among them."""
