"""The frameworks that run on Ray share this Host."""

from rlguard.adapters.ray._actors import ActorClasses
from rlguard.adapters.ray._channel import CHANNEL
from rlguard.patch.host import Host

ON_RAY = Host(CHANNEL, classes=ActorClasses())
