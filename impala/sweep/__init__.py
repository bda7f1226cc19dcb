"""Many runs that differ in some settings.

A `Strategy` (grid, TPE or population-based training) says what to train next. The `Scheduler` gives that to trial
processes, here or on Ray, and notes the results in the `SweepState`, which is sweep.json.
"""
