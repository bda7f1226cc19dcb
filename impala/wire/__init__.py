"""What actors and the learner say to each other, and the sockets that carry it."""
