"""A module for each verb, imported only when it runs. Each has `run(args)`."""
