"""The shipped recipes, and the parts of reading any recipe."""
