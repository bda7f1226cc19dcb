"""Data parallelism: several learners that share each batch."""
