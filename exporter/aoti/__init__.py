"""torch.export and Inductor. Every private torch API that building needs is used in this package."""
