"""Reads the file that `--env-file` names. No error quotes a line, which may hold a key."""

import io
import json
import os
import re
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from triggers.errors import ConfigurationError

_MAX_BYTES = 1024 * 1024
_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


def load_env_file(path: Path) -> None:
    """Set the file's variables. They replace inherited ones, which may name another account."""
    # `load_dotenv` would skip a missing file or a bad line, and the command would then act on
    # whichever account the shell names.
    for binding in parse_stream(io.StringIO(_read(path), newline=None)):
        if binding.key is None and not binding.error:  # A comment.
            continue
        try:
            _set_variable(binding)
        except ValueError as error:
            text, line = binding.original
            line += text[: -len(text.lstrip())].count("\n")  # It starts at any blank lines above.
            raise ConfigurationError(f"Line {line} of the env file {path} {error}") from None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigurationError(f"The env file {path} is over {_MAX_BYTES:,} bytes long")
        if not data.strip():  # Whatever should have written it has probably failed.
            raise ConfigurationError(f"The env file {path} is empty; fill it, or leave it out")
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise ConfigurationError(f"Cannot read the env file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"The env file {path} is not text; save it as UTF-8") from None


def _set_variable(binding: Binding) -> None:
    name, value = binding.key, binding.value
    if name is None or value is None or not _NAME.fullmatch(name):
        raise ValueError("is not NAME=VALUE; check its name, its = and its quotes")
    if _NOT_TEXT.search(value):
        raise ValueError("is not UTF-8 text; save the file as UTF-8")
    if not _SINGLE_QUOTED.match(binding.original.string):
        value = _expand(value)
    if name.startswith("WAKEQ_") and any(character < " " for character in value.strip()):
        raise ValueError(
            f"puts a line break, tab or the like into {name}; "
            "keep it on one line, and put a value with backslashes in single quotes"
        )
    try:
        os.environ[name] = value
    except UnicodeEncodeError:
        raise ValueError("has a character that this locale lacks; set PYTHONUTF8=1") from None


def _expand(value: str) -> str:
    parts, known = list(parse_variables(value)), os.environ
    if any(isinstance(p, Variable) and p.default is None and p.name not in known for p in parts):
        raise ValueError(
            "uses a ${variable} that is not set; set it, or put the value in single quotes "
            "to keep it as it is"
        )
    return "".join(part.resolve(known) for part in parts)
