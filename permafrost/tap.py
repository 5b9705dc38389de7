"""Internal. The options of `twistd permafrost`, and the one place that wires the parts together."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

from twisted.internet.interfaces import IReactorTime
from twisted.python import usage

from permafrost.config.reader import ConfigError
from permafrost.config.settings import MIB, Config, Limits
from permafrost.config.sources import load
from permafrost.ledger.books import Books
from permafrost.lineage.table import Table
from permafrost.store.interface import Store
from permafrost.store.recordings import Recordings
from permafrost.store.sqlite import SqliteStore
from permafrost.web.exchange import Exchange, Parts
from permafrost.web.lineages import Lineages
from permafrost.web.metrics import Metrics
from permafrost.web.recorder import Recorder
from permafrost.web.routes import MetricsRoutes, Routes
from permafrost.web.service import Permafrost, StartError
from permafrost.web.site import Site
from permafrost.web.upstream import Connector
from permafrost.web.views import Views
from permafrost.web.worker import Worker

_SCRAPER_LIMITS = Limits(body_mib=1, buffered_mib=1, connections=64)


class Options(usage.Options):
    longdesc = "A flag beats a PERMAFROST_* variable, which beats the config file."
    optParameters: ClassVar[list[list[str | None]]] = [
        ["config", None, None, "A YAML file of settings, such as permafrost.yaml."],
        ["port", None, None, "The port for clients (8787); 0 takes a free one."],
        ["metrics-port", None, None, "The port for Prometheus (9787); 0 takes a free one."],
        ["upstream", None, None, "A Messages base URL (https://api.deepseek.com/anthropic)."],
        ["mode", None, None, "off, safe or aggressive (the default)."],
        ["state-dir", None, None, "The folder for the database (~/.permafrost)."],
    ]

    def postOptions(self) -> None:
        try:
            self.config = load(self, os.environ)
        except ConfigError as error:
            raise StartError(str(error)) from None
        # twistd's own defaults are to daemonise and to leave files in the working directory.
        runner = self.parent
        if runner is not None and "logger" in runner:
            runner["nodaemon"] = True
            if runner.get("pidfile") == "twistd.pid":
                runner["pidfile"] = ""
            if not (
                runner["logger"] or runner.get("syslog") or runner["logfile"] not in (None, "-")
            ):
                runner["logger"] = f"permafrost.web.logs.{self.config.log_format}_observer"


def makeService(options: Options) -> Permafrost:
    from twisted.internet import reactor

    try:
        return build(options.config, reactor, IReactorTime(reactor), os.environ)
    except ConfigError as error:
        raise StartError(str(error)) from None


def build(
    config: Config,
    reactor: Any,
    clock: IReactorTime,
    environ: Mapping[str, str],
    store: Store | None = None,
) -> Permafrost:
    """`reactor` does the I/O, and `clock` gives the time and every deadline."""
    kept = config.lineages
    store = store or SqliteStore(
        config.state_dir / "permafrost.db", kept.disk_mib * MIB, kept.retention_s
    )
    storing = Worker("store", reactor.callFromThread, max_jobs=2000)
    parsing = Worker("parser", reactor.callFromThread, max_jobs=config.limits.connections)
    recording = Worker("recorder", reactor.callFromThread, max_jobs=16)
    metrics = Metrics()
    metrics.declare(config.upstream_name, config.upstream.profile)
    recordings = Recordings(config.state_dir / "recordings", kept.retention_s)
    parts = Parts(
        clock,
        Connector(reactor, clock, config.upstream, config.timeouts, environ),
        Lineages(Table(kept.memory_mib * MIB, kept.retention_s), store, storing, clock, metrics),
        Books(),
        metrics,
        Recorder(recordings, recording, clock, metrics),
        parsing,
    )
    exchanges: set[Exchange] = set()
    routes = Routes(config, parts, Views(config, parts, exchanges), exchanges)
    site = Site(routes, clock, config.limits, config.timeouts)
    metrics.watch("open_streams", "Requests that are being relayed.", lambda: len(exchanges))
    metrics.watch("buffered_bytes", "Request bodies in memory.", lambda: site.buffered)
    return Permafrost(
        reactor,
        config,
        parts,
        store,
        routes,
        site,
        Site(MetricsRoutes(metrics), clock, _SCRAPER_LIMITS, config.timeouts),
        exchanges,
        [storing, parsing, recording],
    )
