"""From the arguments to a command, and from its outcome to an exit code."""

import argparse
import contextlib
import dataclasses
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

import relrecall
from relrecall.cli import (  # noqa: F401 (their commands register themselves)
    comparing,
    fitted,
    flow,
    general,
    knowledge,
    linear_maps,
    probing,
    relations,
    rewriting,
    tracing,
)
from relrecall.cli.command import COMMANDS, Command
from relrecall.cli.flags import FIRST_HEADING, FlagParser, flag_of
from relrecall.cli.printing import tell
from relrecall.errors import RelrecallError

USERS_MISTAKE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
QUESTIONS = {
    "Where do I start?": ("demo", "check"),
    "Which facts does the model know, and why does it miss others?": ("knowledge", "diagnose"),
    "How does a fact reach the answer?": ("dissect", "knockout", "lens", "lens-map", "direct-effects"),
    "Which heads are enough, and what does one do?": ("circuit", "head"),
    "What does a passage, an edit or another model change?": ("conflict", "score-edit", "compare"),
    "Can a fact be rewritten, and where?": ("rewrite", "rewrite-layers"),
    "Where is the relation itself held?": ("transplant", "neurons"),
    "Where is the subject's effect carried?": ("trace", "trace-facts", "consistency", "repair"),
    "Is a relation one linear map?": ("evaluate-lre", "fit-lre", "attribute-lens"),
    "Can a probe read the relation?": ("probe", "grid", "relations", "lexical"),
    "What does a probe find in my own text?": ("fit", "predict", "explain", "scan"),
    "Does the model use what a probe reads?": ("ablate", "faithfulness", "probe-against-model"),
    "How do I manage what is stored?": ("export", "cache"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 on success, 1 if `check` fails, 2 for a user's mistake, 130 when interrupted, 141 on a closed pipe."""
    try:
        try:
            return _execute(parse(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except RelrecallError as error:
        tell(f"error: {error}")
        return USERS_MISTAKE
    except KeyboardInterrupt:
        tell("Interrupted. Finished work is cached: run the same command to go on.")
        return INTERRUPTED
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # or Python fails again, flushing them as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return PIPE_CLOSED


def parse(arguments: Sequence[str]) -> Command:
    chooser = argparse.ArgumentParser(
        "relrecall",
        description=_overview(),
        epilog="`relrecall COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    chooser.add_argument("--version", action="version", version=f"relrecall {relrecall.__version__}")
    chooser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    name = chooser.parse_args(arguments[:1]).command

    command = COMMANDS[name]
    parser = FlagParser(f"relrecall {name}", command.__doc__)
    for base in command.__mro__:
        for group in vars(base).get("takes", ()):
            parser.add_options(group, str(group.__doc__), command.several)
    parser.add_options(command, FIRST_HEADING, ())
    flags = vars(parser.parse_args(arguments[1:]))
    own = {
        field.name: flags[flag] for field in dataclasses.fields(command) if (flag := flag_of(field)) in flags
    }
    return command(flags=flags, **own)


def _overview() -> str:
    lines = ["See how a language model recalls facts and relations."]
    for question, names in QUESTIONS.items():
        lines += ["", question, *(f"  {name:<21}{COMMANDS[name].__doc__}" for name in names)]
    return "\n".join(lines)


def _execute(command: Command) -> int:
    with _messages_on_stderr():
        text, exit_code = command.execute()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a letter outside its encoding must not cost the results
        sys.stdout.reconfigure(errors="backslashreplace")
    print(text)
    return exit_code


@contextlib.contextmanager
def _messages_on_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("relrecall"), logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            yield
    finally:
        log.removeHandler(handler)
