"""Open MPI's parameter files, and the files of --tune, which may also hold -x and --mca."""

import re
import shlex

from pyrun.mappers.textfile import read_text
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt
from pyrun.protocol.record import Record

_BLOCK_COMMENT = re.compile(r"^[ \t]*/\*.*?\*/", re.MULTILINE | re.DOTALL)
_SETTING = re.compile(r"""([\w.-]+)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))(?:\s*(?<=\s)#.*)?""")
_MCA = ("mca", "gmca", "omca", "prtemca")


class ParameterFile(Record):
    settings: dict[str, tuple[str, str]]  # By key: the last value, and where it stands.
    exports: list[str]  # As for -x.
    faults: list[UsageError]  # One for each line that says nothing we know.


def read_parameter_file(path: str) -> ParameterFile:
    text = read_text(path, "parameter file").replace("\r\n", "\n").replace("\r", "\n")
    text = _BLOCK_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    file = ParameterFile({}, [], [])
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith(("#", "//")):
            continue
        where = f"{path}, line {number}"
        try:
            _read_line(line, where, file)
        except (ValueError, IndexError):
            remedy = "Write KEY = VALUE, --mca KEY VALUE or -x NAME=VALUE."
            file.faults.append(UsageError(f"{where}: {excerpt(line)} is no setting.", remedy))
    return file


def _read_line(line: str, where: str, file: ParameterFile) -> None:
    if not line.startswith("-"):
        if not (match := _SETTING.fullmatch(line)):
            raise ValueError
        file.settings[match[1]] = match[2] or match[3] or match[4] or "", where
        return
    words = shlex.split(line, comments=True)
    while words:
        flag = words.pop(0)
        if flag in ("-x", "--x"):
            export = words.pop(0)
            if words[:1] == ["="]:
                export += words.pop(0) + words.pop(0)
            file.exports.append(export)
        elif flag.startswith("-") and flag.lstrip("-") in _MCA:
            key = words.pop(0)
            file.settings[key] = words.pop(0), where
        else:
            raise ValueError
