"""A trained agent on its own: loading, evaluating, filming and exporting it."""
