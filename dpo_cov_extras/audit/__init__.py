"""For audit_pairs.py: probe.py gives each label a second opinion, and figure.py draws the length bias."""
