"""A module for each way of storing weights. Each gives lazy `Stored` tensors under the Hub's names."""
