"""Guards for SkyRL: `skyrl.train`, and `skyrl_train` of the older skyrl-train."""
