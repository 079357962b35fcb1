"""SkyRL puts a typing.TypedDict in a pydantic model, which pydantic accepts only from Python 3.12."""

import os
import sys
import typing

import typing_extensions

os.environ.update(LOG_LEVEL="CRITICAL", LOGURU_LEVEL="CRITICAL", TQDM_DISABLE="1")
if sys.version_info < (3, 12):
    typing.TypedDict = typing_extensions.TypedDict
