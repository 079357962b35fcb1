"""What verl's users call things."""

REWARD_FUNCTION = "the reward function (compute_score)"
ROLLOUT = "the rollout engine or agent loop"
DIES_ON_IT = "with data.truncation=error the run dies when it reaches one"
