"""The learner's view of its actors: who is connected, who may play, and who gets new weights."""
