"""Who holds each key: most have one from the config, and the rest sign in and renew theirs."""

import asyncio
from collections import Counter
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import aiohttp

COUNT = 200
KEYS = [f"pf-soak-key-number-{n:06}" for n in range(160)]


class People:
    def __init__(self, service, provider, faults):
        self.keys, self.done = dict(enumerate(KEYS)), Counter()
        self._service, self._provider, self._faults = service, provider, faults
        self._renewals, self._turn = {}, asyncio.Lock()
        provider.reset(service.url)
        for number in range(len(KEYS), COUNT):
            provider.employ(f"dev{number}", "eng" if number % 2 else "data")

    async def sign_in(self):
        for number in range(len(KEYS), COUNT):
            await self.renew(number)

    async def renew(self, number):
        """Whoever lost the answer to a renewal signs in anew, since their token may be spent."""
        if number < len(KEYS):
            return
        async with self._turn:
            calm = await self._service.watch()
            with suppress(aiohttp.ClientError):
                if renewal := self._renewals.pop(number, None):
                    issued = await self._call("renew", renewal=renewal)
                else:
                    issued = await self._call("finish", **await self._visit(number))
                self.keys[number], self._renewals[number] = issued["key"], issued["renewal"]
                self.done["renewals" if renewal else "sign-ins"] += 1
            self._faults["a sign-in or a renewal failed"] += calm() and number not in self._renewals

    async def _visit(self, number):
        begun = await self._call("begin", port=9)
        back = await asyncio.to_thread(self._provider.visit, begun["url"], f"dev{number}", ":9/?")
        return {"ticket": begun["ticket"], **dict(parse_qsl(urlsplit(back).query))}

    async def _call(self, step, **fields):
        url = f"{self._service.url}/permafrost/signin/{step}"
        async with aiohttp.request("POST", url, json=fields, raise_for_status=True) as reply:
            return await reply.json()
