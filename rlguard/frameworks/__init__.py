"""For each framework, its adapter and the guards that are particular to it. None imports its framework at the top."""
