"""Tests, demo and benchmarks on the real frameworks. Not shipped."""

import os

# Set before any framework is imported, and inherited by every process that a test starts.
os.environ.update(
    DS_ACCELERATOR="cpu",
    GLOO_SOCKET_IFNAME="lo",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
    # Without CUDA, SkyRL would start a Ray cluster by itself. Only ray_sandbox.py may.
    RAY_ENABLE_AUTO_CONNECT="0",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
    TRL_EXPERIMENTAL_SILENCE="1",
)
