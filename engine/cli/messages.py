"""Translation of the Python keywords that a message names into the command line's flags."""

import logging
import re
import shlex
from typing import Any

import typer

_KEYWORD = re.compile(r'`(\w+)(?:="?([^`]*?)"?)?`')
# Keywords whose CLI parameter has another name.
_PARAMETER_NAMES = {"check_accuracy": "accuracy_check", "layers": "layer", "output": "logits"}


class KeywordTranslator(logging.Formatter):
    """Translates the error messages and log records of `app`. `command_name` is the running command."""

    def __init__(self, app: typer.Typer, command_name: str = "audit") -> None:
        super().__init__()
        self._app, self.command_name = app, command_name

    def format(self, record: logging.LogRecord) -> str:
        return self.translate_message(super().format(record))

    def translate_message(self, message: str) -> str:
        """Return `message` with each backticked `keyword` or `keyword=value` written as a flag.

        A keyword that the running command lacks, such as an option of the run that it reads, is spelled as
        in another command. For `batch` it is a key of the plan, and is left unchanged like any other text.
        """
        program: Any = typer.main.get_command(self._app)
        fallback_commands = () if self.command_name == "batch" else program.commands.values()
        options = {
            parameter.name: parameter
            for command in (*fallback_commands, program.commands[self.command_name])
            for parameter in command.params
            if parameter.param_type_name == "option"
        }

        def translate_match(match: re.Match[str]) -> str:
            keyword, value = match.groups()
            option = options.get(_PARAMETER_NAMES.get(keyword, keyword))
            if option is None or not (flags := option.secondary_opts if value == "False" else option.opts):
                return match[0]
            flag = max(flags, key=len)
            return flag if value in (None, "True", "False") else f"{flag} {shlex.quote(value)}"

        return _KEYWORD.sub(translate_match, message)
