"""Small modules that bind rules to a framework's functions. None imports its framework at the top."""

PACKAGES = {
    "trl": "rlguard.guards.trl",
    "verl": "rlguard.guards.verl",
    "openrlhf": "rlguard.guards.openrlhf",
    "skyrl": "rlguard.guards.skyrl",
    "skyrl_train": "rlguard.guards.skyrl",
    "ray": "rlguard.guards.ray",
}
"""Each package that is guarded, and where its guards are found."""
