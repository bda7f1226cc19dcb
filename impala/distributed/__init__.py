"""Data parallelism, as in section 3 of the IMPALA paper: several learners, or *ranks*, share each batch.

Every rank has its own copy of the agent, its own socket and its own actors. They sum their gradients at each step, so
their weights stay equal. Rank 0 runs the ordinary learner loop, with a `DataParallelLearner` and a `GatheringFeed` that
tell the other ranks to do what it does.

    launchers, torchrun   who starts the other ranks
    rendezvous            how they find rank 0, and get their job from it
    collectives           the all-reduce, and messages between ranks
    learner, feed         rank 0's two parts of the loop
    worker, follower      the other ranks' set-up, and their loop
    balancer              which rank a new actor plays for
"""
