"""The formulas on PyTorch tensors. This package is imported only when a tensor is passed."""
