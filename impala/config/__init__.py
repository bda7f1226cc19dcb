"""What a user can set, and how it is written down."""
