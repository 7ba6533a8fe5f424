"""Checks the rules that keep models free of dtypes and switches, files short, and comments true as code moves."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath

MAX_MODEL_LINES = 300
MAX_SOURCE_LINES = 800
ENVIRONMENT_READER = PurePath("src/base/env.cpp")

CPP_SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h"}
SCRIPT_SUFFIXES = {"", ".cmake", ".py", ".sh", ".toml", ".txt"}

# Strings are matched too, so that a comment sign inside one starts no comment.
STRING = r'"(?:\\.|[^"\\\n])*"'
CPP_COMMENT = re.compile(rf"""R"(\w*)\(.*?\)\1"|{STRING}|'(?:\\.|[^'\\])'|(?P<comment>//[^\n]*|/\*.*?\*/)""", re.S)
SCRIPT_COMMENT = re.compile(rf"""(?P<comment>\"\"\".*?\"\"\"|#[^\n]*)|{STRING}|'[^'\n]*'""", re.S)

CITATION = re.compile(r"\w\.(?:c|cc|cpp|cu|cuh|h|hpp|py|rs|go|js|ts|md|sh|cmake|jinja|json)(?::|#L)\d+")
GETENV = re.compile(r"\b(?:secure_)?getenv\b|\benviron\b")
SWITCH = re.compile(r"\benv\s*\(|base/env\.h")
CONDITIONAL = re.compile(r"^[ \t]*#[ \t]*(?:if|ifdef|ifndef|elif)\b", re.M)
DTYPE = re.compile(
    r"\bD[Tt]ype\b|\b__half\b|(?:(?<![a-z0-9])|(?=[A-Z]))"
    r"(?i:b?f(?:p|loat)?(?:16|32)|f(?:p|loat)?8|(?:nv|mx)?fp4|e4m3|e5m2|e2m1)(?![a-z0-9])"
)


def split_comments(text: str, syntax: re.Pattern[str]) -> tuple[str, str]:
    """The code and the comments of `text`, each with the other blanked so that lines keep their numbers."""
    code, comments, done = "", "", 0
    for match in syntax.finditer(text):
        if match["comment"]:
            before = text[done : match.start()]
            code += before + "\n" * match[0].count("\n")
            comments += "\n" * before.count("\n") + match[0]
            done = match.end()
    return code + text[done:], comments


def violations(path: PurePath, text: str) -> Iterator[str]:
    is_cpp = path.suffix in CPP_SUFFIXES
    code, comments = split_comments(text, CPP_COMMENT if is_cpp else SCRIPT_COMMENT)
    rules = [(CITATION, comments, "a comment cites a line; name the symbol instead")]
    if is_cpp and path != ENVIRONMENT_READER and not path.is_relative_to("tests"):
        rules.append((GETENV, code, f"only {ENVIRONMENT_READER} reads the environment"))
    if is_cpp and (path.is_relative_to("src/models") or path.is_relative_to("src/nn")):
        rules.append((DTYPE, code, "models and blocks name no dtype; the precision policy decides"))
        rules.append((SWITCH, code, "models and blocks do not depend on the environment"))
        rules.append((CONDITIONAL, code, "models and blocks compile one way"))
    for pattern, part, message in rules:
        for match in pattern.finditer(part):
            line = part.count("\n", 0, match.start()) + 1
            yield f"{path}:{line}: {match[0].strip()}: {message}"

    limit = MAX_MODEL_LINES if path.is_relative_to("src/models") else MAX_SOURCE_LINES
    if (lines := len(text.splitlines())) > limit:
        yield f"{path}: {lines} lines, of at most {limit}"


def main() -> int:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    paths = map(Path, subprocess.run(listing, check=True, capture_output=True, text=True).stdout.splitlines())
    sources = [path for path in paths if path.suffix in CPP_SUFFIXES | SCRIPT_SUFFIXES and path.is_file()]
    found = [
        violation
        for path in sources
        if not path.is_relative_to("tests/data")
        for violation in violations(path, path.read_text())
    ]
    print("\n".join(found) or "The structure is sound")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
