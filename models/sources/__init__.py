"""Where a model comes from: aliases, the Hub, folders and checkpoints."""
