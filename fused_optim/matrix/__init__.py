"""Orthogonalizes whole matrices for Muon: the iteration, batching, and the assignment of matrices to ranks."""
