"""Who plays the other seats of a game: the learner's pool of opponents, and the players that actors make of it."""
