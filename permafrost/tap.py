"""Internal. The options of `twistd permafrost`, and the one place that wires the parts together."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.python import usage

from permafrost.api.admin import AdminViews
from permafrost.api.engine import Engine
from permafrost.api.findings import FindingViews
from permafrost.api.health import Health
from permafrost.api.keys import KeyViews
from permafrost.api.notices import NoticeViews
from permafrost.api.offers import Offers
from permafrost.api.prices import PriceViews
from permafrost.api.projects import SessionProjects
from permafrost.api.replays import Replays
from permafrost.api.reports import ReportViews
from permafrost.api.routes import Routes
from permafrost.api.rules import RulesView
from permafrost.api.scrape import MetricsRoutes
from permafrost.api.sessions import Sessions
from permafrost.api.sign_in import SignInViews
from permafrost.api.stats import Stats
from permafrost.api.status_lines import StatusLines
from permafrost.api.stored_text import StoredText
from permafrost.api.usage import UsageViews
from permafrost.auth.flows import Flows
from permafrost.config.schema import MIB, Config, Limits
from permafrost.config.sources import load
from permafrost.dialects import memo
from permafrost.jobs.balances import Balances
from permafrost.jobs.booked import REFRESH_S, Booked
from permafrost.jobs.cache_objects import CacheObjects
from permafrost.jobs.courier import Courier
from permafrost.jobs.keepalive import Keepalive
from permafrost.jobs.notices import NOTICE_S, Notices
from permafrost.jobs.probing import LOOK_S, Probing
from permafrost.jobs.replay import Replayer
from permafrost.ledger.forecast import Forecaster
from permafrost.ledger.totals import RunningTotals
from permafrost.lineage.bookmarks import ParseCache
from permafrost.lineage.table import Table
from permafrost.page.management.tables import exports
from permafrost.page.management.views import Management
from permafrost.page.oversight import Oversight
from permafrost.page.routes import Page
from permafrost.page.spend import Spend
from permafrost.proxy.admit import Admission
from permafrost.proxy.exchange import Proxy
from permafrost.proxy.forecast import Forecasting
from permafrost.proxy.hold import Holding
from permafrost.proxy.plan import Planning
from permafrost.proxy.read import Reader
from permafrost.proxy.send import Sender
from permafrost.proxy.settle import Settling
from permafrost.proxy.tracing import Tracing
from permafrost.service import Permafrost, StartError, open_stores
from permafrost.settings.reader import ConfigError
from permafrost.state import allocator
from permafrost.state.accounts import Accounts
from permafrost.state.executors import THREADS, Executor, Executors, GivingWay
from permafrost.state.findings import StoredFindings
from permafrost.state.learning import Learning
from permafrost.state.lineages import Lineages
from permafrost.state.live_config import LiveConfig
from permafrost.state.nodes import LISTEN_S
from permafrost.state.ownership import Ownership
from permafrost.state.recorder import MAX_WAITING, Recorder
from permafrost.state.spooler import Spooler
from permafrost.state.store_watch import PULSE_S, StoreWatch
from permafrost.state.worker import Worker
from permafrost.store.recordings import Recordings
from permafrost.store.stores import Stores, stores_for
from permafrost.telemetry.faults import Faults
from permafrost.telemetry.logs import log_failure
from permafrost.telemetry.metrics import TICK_S, Metrics
from permafrost.telemetry.traces import Traces
from permafrost.tenants.shares import Shares
from permafrost.transport import certificates, clocks, descriptors
from permafrost.transport.client import Connector
from permafrost.transport.listener import Site
from permafrost.transport.shortcuts import shorten_polling
from permafrost.upstream.booking import Bookkeeper
from permafrost.upstream.dispatch import Dispatcher
from permafrost.upstream.limiter import Limiter

RECOVERY_S, RENT_S, TRIM_S, SWEEP_S = 10, 60, 60, 600  # between the runs of the background work

_SCRAPER_LIMITS = Limits(body_mib=1, buffered_mib=1, connections=8)


class Options(usage.Options):
    longdesc = "A flag beats a PERMAFROST_* variable, which beats the config file."
    optParameters: ClassVar[list[list[str | None]]] = [
        ["config", None, None, "A YAML file of settings, such as permafrost.yaml."],
        ["port", None, None, "The port for clients (8787); 0 takes a free one."],
        ["metrics-port", None, None, "The port for Prometheus (9787); 0 takes a free one."],
        ["upstream", None, None, "A Messages base URL (https://api.deepseek.com/anthropic)."],
        ["mode", None, None, "off, forecast, safe or aggressive (the default)."],
        ["state-dir", None, None, "The folder for the database (~/.permafrost)."],
    ]

    def postOptions(self) -> None:
        try:
            self.config = load(self, os.environ, certificates.check)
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
                runner["logger"] = f"permafrost.telemetry.logs.{self.config.log_format}_observer"


def makeService(options: Options) -> Permafrost:
    descriptors.install_reactor()
    from twisted.internet import reactor

    any_reactor: Any = reactor
    clocks.make_steady(reactor)
    clock = clocks.with_dates(any_reactor, time.time)
    try:
        read = partial(load, options, os.environ)
        service = build(options.config, reactor, clock, os.environ, read)
    except ConfigError as error:
        raise StartError(str(error)) from None
    _tune_process()
    service.chores = [*service.chores, (TRIM_S, allocator.give_back)]
    shorten_polling(reactor)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: any_reactor.callFromThread(service.hang_up))
    return service


def _tune_process() -> None:
    allocator.share_one_heap()
    allocator.reuse_pages()
    gc.freeze()  # the modules live for good, and a full collection stops every stream
    # At the usual 700, it searches what a request is about to free. Full collections are as often.
    gc.set_threshold(5000, 2, 2)
    # The reactor gives up the interpreter at each system call, and waits this long to get it back.
    sys.setswitchinterval(0.0002)


def build(
    config: Config,
    reactor: Any,
    clock: IReactorTime,
    environ: Mapping[str, str],
    read: Callable[[], Config],
    stores: Stores | None = None,
) -> Permafrost:
    """`reactor` does the I/O, `clock` gives the time and deadlines, and `read` a new config."""
    folder, kept, workers = config.state_dir, config.lineages, []
    steady = clocks.steady(clock)

    def worker(name: str, max_jobs: int | Callable[[], int], *more: Any) -> Worker:
        workers.append(Worker(name, reactor.callFromThread, max_jobs, *more))
        return workers[-1]

    def parser(name: str) -> Executor:
        pacer = GivingWay(bodies, reactor.callLater)
        return Executor(worker(name, lambda: live.config.limits.connections, THREADS, pacer))

    def connect(config: Config) -> dict[str, Connector]:
        upstreams = config.upstreams.items()
        return {n: Connector(reactor, steady, u, config.timeouts, environ) for n, u in upstreams}

    metrics = Metrics()
    stores = stores or stores_for(config)
    table = Table(kept.memory_mib * MIB, kept.retention_s)
    lineages = Lineages(table, stores.lineages, worker("lineages", 2000), clock, metrics)
    spooler = Spooler(stores.spool, worker("spool", 10_000), clock, metrics)
    writer, reader, glancer = worker("ledger", 2000), worker("reports", 64), worker("glances", 500)
    surveyor = worker("surveys", 4)
    accounts = Accounts(config, stores, writer, reader, glancer, surveyor, spooler, clock, metrics)
    recordings = Recordings(folder / "recordings", kept.retention_s)
    findings = StoredFindings(accounts, clock)
    live = LiveConfig(read, connect, findings.apply, accounts, worker("config", 4), clock, metrics)
    recorder = Recorder(recordings, worker("recorder", MAX_WAITING), clock, metrics)
    bodies = Shares()
    executors = Executors(parser("parser"), parser("slow parser"))
    totals, parse_cache, ownership = RunningTotals(), ParseCache(), Ownership(accounts, clock)

    limiter, faults = Limiter(accounts, clock, metrics), Faults(steady.seconds, metrics)
    bookkeeper = Bookkeeper(accounts.ledger_writer, totals, limiter, clock, metrics, faults)
    dispatcher = Dispatcher(limiter, bookkeeper, clock)

    replayer = Replayer(live, accounts, limiter, dispatcher, bookkeeper, executors.quick, clock)
    keepalive = Keepalive(replayer, lambda: live.config, clock, metrics)
    cache_objects = CacheObjects(live, accounts, clock, metrics)
    balances, booked = Balances(live, accounts, clock, metrics), Booked(accounts, clock, metrics)
    courier, aside = Courier(reactor.callFromThread, clock, metrics), worker("telling", 1000)
    notices = Notices(accounts, bookkeeper.answers, balances, booked, courier, aside, clock)
    tracing = Tracing(Traces(environ, metrics), aside, clock, reactor)

    learning = Learning(lineages, executors.quick, totals.accepted, clock.seconds)
    planning = Planning(lineages, learning, totals, executors, faults, clock.seconds)
    holding = Holding(keepalive, clock, metrics)
    forecaster = Forecaster(kept.memory_mib * MIB, kept.retention_s)
    forecasting = Forecasting(forecaster, worker("forecast", 100_000), bookkeeper)
    proxy = Proxy(
        Admission(live, accounts, limiter),
        Reader(parse_cache, executors, ownership, faults),
        planning,
        forecasting,
        holding,
        Sender(dispatcher, planning, cache_objects, recorder, accounts.projects),
        Settling(bookkeeper, ownership, tracing),
        clock,
    )

    holders = proxy, parse_cache, totals, keepalive, cache_objects, forecasting
    erasers = [lambda key: memo.clear(), *(holder.forget for holder in holders)]
    text = StoredText(accounts, lineages, recorder, erasers, executors.quick, clock)
    accounts.on_forget = lambda key: Deferred.fromCoroutine(text.forget_here(key)).addErrback(
        log_failure, "forget_failed"
    )
    accounts.on_end = keepalive.end
    replays = Replays(accounts, keepalive, clock)
    usage = UsageViews(accounts, totals)
    stats = Stats(accounts, findings, totals, holding, keepalive, clock)
    sessions = Sessions(accounts, totals, clock)
    engine = Engine(live, accounts, clock)
    flows = Flows(accounts, reactor.callFromThread, clock)
    oversight = Oversight(accounts, notices)
    views = [Spend(accounts, usage, stats).view, *oversight.views]
    page = Page(accounts, stats, [*views, *Management(accounts).views])
    routes = Routes(
        Health(accounts, lineages).routes,
        page.files,
        stats.routes
        | replays.routes
        | SessionProjects(accounts.projects).routes
        | sessions.routes
        | usage.routes
        | page.routes
        | StatusLines(accounts, stats.spender).routes
        | text.routes
        | {"engine": {b"GET": engine.describe}}
        | {"offers": {b"GET": Offers(accounts, clock).describe}},
        {
            **KeyViews(accounts, clock.seconds).routes,
            **ReportViews(accounts, clock.seconds).routes,
            **PriceViews(accounts, balances, clock.seconds).routes,
            **AdminViews(live, accounts).routes,
            **exports(accounts),
            **oversight.routes,
            **NoticeViews(notices).routes,
            **FindingViews(findings).routes,
            **RulesView(live, totals.credits, learning).routes,
            "keys/*/forget": {b"POST": text.forget_for_admin},
        },
        SignInViews(flows, accounts).routes,
        proxy,
        accounts,
        limiter,
        clock,
        metrics,
        totals.accepted,
    )
    site, scraping = (
        Site(routes, reactor, steady, config.limits, config.timeouts, bodies),
        MetricsRoutes(metrics),
    )
    metrics.watch("open_streams", "Requests that are being relayed.", lambda: len(proxy.open))
    metrics.watch("buffered_bytes", "Request bodies in memory.", lambda: site.buffered)

    sweeps = memo.age, parse_cache.age, lineages.sweep, lineages.redact, recorder.sweep
    return Permafrost(
        reactor=reactor,
        clock=clock,
        live=live,
        accounts=accounts,
        open_stores=partial(open_stores, accounts, findings, lineages, scraping),
        site=site,
        metrics_site=Site(scraping, reactor, steady, _SCRAPER_LIMITS, config.timeouts),
        proxy=proxy,
        keepalive=keepalive,
        traces=tracing.traces,
        chores=[
            (TICK_S, lambda: metrics.tick(steady.seconds())),
            (RECOVERY_S, accounts.recover),
            (PULSE_S, StoreWatch(accounts, worker("checks", 2), clock).look),
            (RECOVERY_S, lambda: keepalive.review(accounts.directory)),
            (REFRESH_S, booked.refresh),
            (REFRESH_S, findings.refresh),
            (LOOK_S, Probing(live, findings, dispatcher, clock).look),
            *([(LISTEN_S, accounts.listen)] if accounts.store.shared else []),
            *((NOTICE_S, outbox.look) for outbox in notices.outboxes),
            (RENT_S, cache_objects.review),
            *(
                (SWEEP_S, job)
                for job in (
                    *sweeps,
                    forecasting.sweep,
                    ownership.sweep,
                    accounts.roll_up,
                    balances.poll,
                )
            ),
        ],
        closers=[
            flows.close,
            notices.close,
            tracing.close,
            cache_objects.close,
            accounts.close,
            recorder.sweep,
            lineages.close,
            live.close,
        ],
        workers=workers,
    )
