"""The `permafrost` command."""

import click

from permafrost import __version__
from permafrost.cli.analyze import analyze
from permafrost.cli.demo import demo
from permafrost.cli.doctor import doctor
from permafrost.cli.emulator import emulator
from permafrost.cli.privacy import forget, record


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="permafrost")
def main() -> None:
    """See what the prompt cache is doing. The service itself is started by `twistd permafrost`.

    Commands that ask the service find it by PERMAFROST_URL (http://127.0.0.1:8787), and send the
    key in ANTHROPIC_AUTH_TOKEN or ANTHROPIC_API_KEY.
    """


for command in (analyze, demo, doctor, emulator, forget, record):
    main.add_command(command)
