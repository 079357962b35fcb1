"""The adapters and the guards for SkyRL."""

from rlguard.adapters.ray._host import ON_RAY

HOST = ON_RAY
