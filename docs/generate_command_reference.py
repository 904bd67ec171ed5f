"""Write reference/commands.md from the `--help` of every command."""

from pathlib import Path

import typer

from costheta import cli

OUTPUT_PATH = Path(__file__).parent / "reference" / "commands.md"
HELP_WIDTH = 100
HEADER = """\
# Commands

This page is the `--help` of every command, written by `docs/generate_command_reference.py`.
[The command line](../guide/command-line.md) is the guide.
"""


def render_help(command, name, parent_context=None):
    """Return the `--help` text of `command` as a code block, and the command's context."""
    context = command.make_context(
        name, [], parent_context, resilient_parsing=True, terminal_width=HELP_WIDTH
    )
    return f"```text\n{command.get_help(context)}\n```\n", context


def render_command_reference():
    """Return the page as Markdown."""
    root_command = typer.main.get_command(cli.app)
    root_help, root_context = render_help(root_command, "costheta")
    blocks = [HEADER, root_help]
    for name, command in root_command.commands.items():
        command_help, _ = render_help(command, name, root_context)
        blocks += [f"## {name}\n", command_help]
    return "\n".join(blocks)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_command_reference(), "utf-8", newline="\n")
