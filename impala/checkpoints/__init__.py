"""What a run stores: the checkpoint format, its migration, the run folder, the best checkpoint, and rollback."""
