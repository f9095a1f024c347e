"""One experiment that everyone runs alike: speed and memory, as a report that can be stored."""
