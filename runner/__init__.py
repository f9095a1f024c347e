"""From a model or an artifact to text."""
