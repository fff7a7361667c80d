"""The `jaxcoda` command. Nothing heavy is imported until a command runs, so that `--help` answers at once."""


def main() -> None:
    """Run the command line."""
    from jaxcoda.cli.commands import app
    from jaxcoda.cli.console import stop

    try:
        app(prog_name="jaxcoda")
    except OSError as failure:
        stop(failure)
