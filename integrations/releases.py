"""The one list of framework releases. It drives the test environments and the compatibility table."""

from dataclasses import dataclass

TORCH = "torch==2.13.0"


@dataclass(frozen=True)
class Release:
    distribution: str
    version: str
    pins: str
    """The freeze in integrations/pins that the environment starts from."""
    overrides: tuple[str, ...] = ()
    python: str | None = None
    """None: the interpreter that runs nox."""
    variant: str = ""
    sweep_only: bool = False
    """It has a freeze of its own, and is still left out of `make test`."""

    @property
    def framework(self) -> str:
        return self.distribution.removesuffix("-train").removeprefix("ms-")

    @property
    def name(self) -> str:
        return f"{self.distribution}-{self.version}" + (f"-{self.variant}" if self.variant else "")

    @property
    def in_ci(self) -> bool:
        return self.name == self.pins and not self.sweep_only


_OLD_SKYRL = (
    "ray==2.51.1",
    "hydra-core==1.3.2",
    "omegaconf==2.3.1",
    "antlr4-python3-runtime==4.9.3",
    "fastapi==0.168.4",
    "starlette==1.11.2",
    "opentelemetry-api==1.46.2",
    "uvicorn==0.58.0",
)
_OLDEST_SKYRL = (
    "transformers==4.57.1",
    "huggingface-hub==0.36.2",
    "datasets==4.0.0",
    "dill==0.3.8",
    "multiprocess==0.70.16",
    "fsspec==2025.3.0",
    "tokenizers==0.22.2",
    "peft==0.17.1",
    *_OLD_SKYRL,
)
_HUB_1 = (
    "huggingface-hub==1.33.0",
    "httpx==0.29.0",
    "httpcore==1.0.9",
    "certifi==2026.10.19.post1",
    "requests==2.34.2",
    "urllib3==2.8.1",
    "charset-normalizer==3.5.3",
)
_UNSLOTH = (
    "unsloth-zoo==2026.12.13",
    "annotated-types==0.8.0",
    "bitsandbytes==0.51.0",
    "einops==0.8.2",
    "msgspec==0.23.0",
    "nest-asyncio==1.6.0",
    "peft==0.18.0",
    "pillow==13.0.0",
    "pydantic==2.14.4",
    "pydantic-core==2.50.5",
    "sentencepiece==0.2.3",
    "structlog==26.1.0",
    "torchao==0.18.0",
    "triton==3.9.0",
    "typing-inspection==0.4.5",
    "tyro==1.0.17",
    "wheel==0.48.0",
)

RELEASES = (
    Release("trl", "0.19.0", "trl-0.23.0", ("transformers==4.53.3", "tokenizers==0.21.4")),
    Release("trl", "0.23.0", "trl-0.23.0"),
    Release("trl", "0.23.0", "trl-0.23.0", ("transformers==4.57.1",), variant="transformers4.57"),
    Release("trl", "0.26.2", "trl-0.23.0", ("transformers==4.57.1",)),
    Release("trl", "1.0.0", "trl-1.20.0", ("transformers==5.5.0", "tokenizers==0.22.2", "kernels==0.12.3", *_HUB_1)),
    Release("trl", "1.10.0", "trl-1.20.0", ("transformers==5.16.1", "kernels==0.12.3", *_HUB_1)),
    Release("trl", "1.20.0", "trl-1.20.0"),
    Release("verl", "0.4.1", "verl-0.5.0", ("tensordict==0.6.2", "setuptools==80.9.0", "peft==0.17.1")),
    Release("verl", "0.5.0", "verl-0.5.0"),
    Release("verl", "0.6.1", "verl-0.5.0", ("tensordict==0.10.0", "peft==0.17.1")),
    Release("verl", "0.7.1", "verl-0.9.1"),
    Release("verl", "0.8.0", "verl-0.9.1"),
    Release("verl", "0.9.1", "verl-0.9.1"),
    Release("openrlhf", "0.8.0", "openrlhf-0.8.11"),
    Release("openrlhf", "0.8.11", "openrlhf-0.8.11"),
    Release("openrlhf", "0.9.10", "openrlhf-0.11.2"),
    Release("openrlhf", "0.10.4", "openrlhf-0.11.2"),
    Release("openrlhf", "0.11.2", "openrlhf-0.11.2"),
    Release("skyrl-train", "0.3.1", "skyrl-0.5.0", _OLDEST_SKYRL, python="3.12"),
    Release("skyrl", "0.1.0", "skyrl-0.3.0", _OLDEST_SKYRL),
    Release("skyrl", "0.2.0", "skyrl-0.3.0", _OLD_SKYRL),
    Release("skyrl", "0.3.0", "skyrl-0.3.0"),
    Release("skyrl", "0.4.0", "skyrl-0.5.0"),
    Release("skyrl", "0.5.0", "skyrl-0.5.0"),
    Release("skyrl", "0.5.0", "skyrl-0.5.0", python="3.12", variant="py3.12"),
    Release("llamafactory", "0.9.5", "llamafactory-0.9.5"),
    Release("ms-swift", "4.6.0", "ms-swift-4.6.0", sweep_only=True),
    Release("axolotl", "0.21.0", "axolotl-0.21.0", sweep_only=True),
    Release("unsloth", "2026.10.9", "trl-0.23.0", _UNSLOTH),
)
TOOLS = ("llamafactory", "swift", "axolotl", "unsloth")
"""These are built on transformers. Each has one release, on which all its tests run."""
WITH_LONG_TAIL = ("verl", "openrlhf")
"""The long tail of their newest release takes so long that the sweep gives it a session and a results file."""


def newest(framework: str) -> Release:
    return [release for release in RELEASES if release.framework == framework and release.in_ci][-1]


def sweep_marks(release: Release) -> str:
    """Select what the release's own session of the sweep runs, as an expression for pytest's -m."""
    if not release.in_ci and release.framework not in TOOLS:
        return "not processes"
    if release.framework in WITH_LONG_TAIL and release == newest(release.framework):
        return "not long_tail"  # the session `long_tail` runs the rest
    return "long_tail or not long_tail"
