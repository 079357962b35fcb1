"""verl's users know these things by these names."""

REWARD_FUNCTION = "the reward function (compute_score)"
ROLLOUT = "the rollout engine or agent loop"
DIES_ON_IT = "with data.truncation=error the run dies when it reaches one"
