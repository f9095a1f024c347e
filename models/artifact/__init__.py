"""The stored form of an exported model. The exporter writes it and the runner reads it."""
