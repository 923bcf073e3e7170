"""The model: loading it, dividing it among processes, planning its memory, and the Policy that a script trains."""
