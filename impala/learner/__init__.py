"""The learner's side: from unrolls that arrive to batches that are ready on its device."""
