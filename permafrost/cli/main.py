"""The `permafrost` command."""

import click

from permafrost import __version__
from permafrost.cli.analyze import analyze
from permafrost.cli.budgets import budgets
from permafrost.cli.demo import demo
from permafrost.cli.doctor import doctor
from permafrost.cli.emulator import emulator
from permafrost.cli.keys import keys
from permafrost.cli.operate import backup, check, reload
from permafrost.cli.privacy import forget, record
from permafrost.cli.probe import probe
from permafrost.cli.reports import audit, ledger, reconcile, report
from permafrost.cli.warm import warm


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="permafrost")
def main() -> None:
    """See what the prompt cache is doing, and who spent what.

    The service itself is started by `twistd permafrost`.

    Commands that ask the service find it by PERMAFROST_URL (http://127.0.0.1:8787). A developer's
    send the key in ANTHROPIC_AUTH_TOKEN or ANTHROPIC_API_KEY. An operator's send the admin token,
    from PERMAFROST_ADMIN_TOKEN or $PERMAFROST_HOME/admin.token.
    """


_FOR_DEVELOPERS = analyze, demo, doctor, emulator, forget, record, warm
_FOR_OPERATORS = audit, backup, budgets, check, keys, ledger, probe, reconcile, reload, report

for command in (*_FOR_DEVELOPERS, *_FOR_OPERATORS):
    main.add_command(command)
