"""The scorer's files, models and picture."""
