"""The actor loop, the learner loop and what joins them. It is handed its agent, algorithm and envs."""
