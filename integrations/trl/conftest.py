import functools

import pytest
from accelerate.utils import imports
from dill import detect


@pytest.fixture(autouse=True, scope="session")
def remember_what_cannot_change():
    """For speed only. Each small run would read packages' metadata and disassemble TRL's functions again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(imports, "_is_package_available", functools.cache(imports._is_package_available))
        patch.setattr(detect, "nestedglobals", functools.cache(detect.nestedglobals))
        yield
