"""The machine at hand: its devices, cores, memory and compiler."""
