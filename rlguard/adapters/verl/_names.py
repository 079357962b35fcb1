"""verl's users know these things by these names."""

REWARD_FUNCTION = "the reward function (compute_score)"
ROLLOUT = "the rollout engine or agent loop"
DIES_ON_IT = "with data.truncation=error the run dies when it reaches one"
RESUMES = {
    "start_from_weights": "merge it with verl.model_merger, and train that model with trainer.resume_mode=disable",
    "more_steps": "trainer.total_epochs or trainer.total_training_steps",
    "total_steps": "trainer.total_training_steps",
    "epochs": "trainer.total_epochs",
}
