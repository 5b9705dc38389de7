"""A quick, seeded form of the fuzzing."""

from random import Random

import pytest
from twisted.internet.threads import deferToThread

from tests.support import fuzz, fuzz_routes

ROUNDS = {fuzz.splitting: 1500, fuzz.alignment: 120, fuzz.scanning: 1500, fuzz.dechunking: 5000}
ROUNDS |= {fuzz.ruling: 100, fuzz.reading: 150, fuzz.calling: 100}


def mutated(data, random, words):
    for _ in range(random.randrange(1, 5)):
        at, other = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        new = [b"", random.randbytes(1), random.choice(words), data[other : other + 40]]
        data = data[:at] + random.choice(new) + data[at + random.randrange(4) :]
    return data


@pytest.mark.parametrize("check", ROUNDS, ids=lambda check: check.__name__)
async def test_a_parser_keeps_its_word_on_mutated_input(check):
    try:
        await deferToThread(try_mutations, check)
    finally:
        await fuzz_routes.SERVICE.stop()


def try_mutations(check):
    random = Random(0)
    for data in fuzz.SEEDS[check]:
        check(data)
    for _ in range(ROUNDS[check]):
        data = mutated(random.choice(fuzz.SEEDS[check]), random, fuzz.words_for(check))
        try:
            check(data)
        except Exception as error:
            error.add_note(f"with {data!r}")
            raise


@pytest.mark.parametrize("seed", fuzz.SEEDS[fuzz.alignment])
def test_the_seeds_for_alignment_do_leave_bookmarks_in_every_dialect_and_spacing(seed):
    assert max(len(mark.indexed.roles) for mark in fuzz.alignment(seed).parse_cache.of("k")) > 4
