"""A team's month. Developers differ in volume, model and client, and sessions in length."""

from collections.abc import Iterator
from datetime import UTC, datetime
from heapq import merge
from random import Random

from permafrost.dialects.trace import Record
from permafrost.emulator.agent import Session, Workspace, server_tools
from permafrost.emulator.day import START
from permafrost.emulator.prose import sentences

HOUR, DAY = 3600, 86_400


def month(seed: int, developers: int, days: int) -> Iterator[Record]:
    """`days` are working days."""
    each = (_developer(f"{seed}-{number}", days) for number in range(developers))
    return merge(*each, key=lambda record: record.t)


def _developer(name: str, days: int) -> Iterator[Record]:
    random, home, now = Random(name), f"/home/dev{name}", START
    appetite, on_pro = random.lognormvariate(0, 0.6), random.random()
    client = {"layout": "legacy", "version": "2.1.170"} if random.random() < 0.3 else {}
    for day in range(days):
        # Some begin so late that they work past midnight.
        now = max(now, START + (day + day // 5 * 2) * DAY + random.uniform(0, 15) * HOUR)
        for number in range(1 + int(random.expovariate(1) * appetite)):
            repository = random.choice(("billing", "billing", "storefront"))
            place = Workspace(f"dev{name}", home, f"{home}/{repository}")
            place.rules = [sentences(f"{repository} rule {n}", 80) for n in range(8)]
            place.date = str(datetime.fromtimestamp(now, UTC).date())
            place.commits = [f"{random.getrandbits(28):07x} Go on"]
            title = f"{name}-{day}-{number}"
            model = "deepseek-v4-pro" if random.random() < on_pro**2 else "deepseek-flash"
            session = Session(place, title, sentences(title, 100), model=model, **client)
            for left in reversed(range(min(60, 1 + int(random.lognormvariate(1.2, 0.9))))):
                now += random.uniform(10, 120)
                is_over = not left or random.random() < 0.2
                yield session.step(now, 0 if is_over else random.randint(10, 120))
                if is_over and left:
                    now += _interlude(session, random)
            now += random.uniform(0.1, 1) * HOUR


def _interlude(session: Session, random: Random) -> float:
    """What happens between two prompts, and how long it takes."""
    match random.choices(("talk", "resume", "server", "effort", "compact"), (5, 3, 1, 0.5, 0.5))[0]:
        case "resume":
            session.workspace.status = [f" M src/part_{session.requests}.py"]
            session.resume("Carry on.")
            return random.expovariate(1 / HOUR)
        case "server":
            session.tools += server_tools(f"server{session.requests}", 4)
        case "effort":
            session.effort = "max" if session.effort == "high" else "high"
        case "compact":
            session.compact()
            return 60
    session.say("Now the next part.")
    return 60
