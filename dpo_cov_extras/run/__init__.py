"""The run folder: what identifies a run, its checkpoint, its reports and its model card."""
