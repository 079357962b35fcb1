"""Each package that is guarded, and the module in which the runtime finds its guards."""

PACKAGES = {
    "trl": "rlguard.frameworks.trl",
    "verl": "rlguard.frameworks.verl",
    "openrlhf": "rlguard.frameworks.openrlhf",
    "skyrl": "rlguard.frameworks.skyrl",
    "skyrl_train": "rlguard.frameworks.skyrl",
    "ray": "rlguard.frameworks.ray",
}
