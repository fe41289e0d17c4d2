"""What families are built from. A layer reads its share of the weights as it is made, and then only calls kernels."""
