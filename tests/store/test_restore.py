"""Restoring a backup brings back no key or secret that was taken away after it."""

import shutil
import subprocess

import pytest
from pytest_twisted import ensureDeferred

from permafrost.store.copies import back_up
from permafrost.tenants.rotation import MAX_OVERLAPPING
from tests.support.postgres import programs
from tests.support.rig import KEY, until


async def status(rig, key):
    return (await (await rig.send(key=key)).reply()).status


async def backed_up_with_a_key(rig):
    made = await rig.start_for_org().admin("keys", {"developer": "ana"})
    back_up(rig.folder / "state", rig.folder / "backup")
    return made["id"], made["key"]


async def delete(rig, *names):
    await rig.stop()
    for path in [path for name in names for path in rig.folder.glob(f"state/{name}*")]:
        path.unlink()


async def restore(rig, *also):
    await delete(rig, "accounts.db", *also)
    shutil.copy(rig.folder / "backup", rig.folder / "state/accounts.db")
    rig.start_for_org()


@ensureDeferred
async def test_revoked_keys_stay_revoked_and_the_store_learns_it_again(rig):
    name, key = await backed_up_with_a_key(rig)
    own = (await rig.view("stats")).json()["key"]
    later = await rig.admin("keys", {"developer": "bo"})
    for revoked in (name, own, later["id"]):
        await rig.admin(f"keys/{revoked}/revoke", {})
    await delete(rig, "accounts.db")
    (rig.folder / "state/installation").unlink()
    assert await rig.start_for_org().admin("keys") == []  # an empty store is another installation
    await restore(rig, "installation")
    assert [await status(rig, secret) for secret in (key, KEY, later["key"])] == [401] * 3
    await rig.admin("keys", {"developer": "bo", "key": later["key"]}, 409)
    await delete(rig, "revocations.db")
    assert await status(rig.start_for_org(), key) == 401
    assert [event["source"] for event in await rig.admin("audit")].count("restore") == 3


@pytest.mark.parametrize("rotations", [1, MAX_OVERLAPPING + 2])
@ensureDeferred
async def test_a_rotated_secret_stays_out_and_the_newest_one_works(rig, rotations):
    name, first = await backed_up_with_a_key(rig)
    secrets = [first]
    for _ in range(rotations):
        secrets.append((await rig.admin(f"keys/{name}/rotate", {"overlap_hours": 0}))["key"])
    for _ in range(2):
        await restore(rig)
        assert {await status(rig, secret) for secret in secrets[:-1]} == {401}
        await rig.exchange(key=secrets[-1])


@ensureDeferred
async def test_a_revocation_from_before_the_file_existed_is_taken_into_it(rig):
    name, key = await backed_up_with_a_key(rig)
    await rig.admin(f"keys/{name}/revoke", {})
    await delete(rig, "revocations.db")
    await restore(rig.start_for_org())
    assert await status(rig, key) == 401


@ensureDeferred
async def test_a_file_that_cannot_be_written_stops_no_revocation_and_is_tried_again(rig):
    name, key = await backed_up_with_a_key(rig)
    (rig.folder / "state/revocations.db").mkdir()
    await rig.admin(f"keys/{name}/revoke", {})
    await rig.pause(10)
    await until(lambda: rig.logged("revocations_unsaved"))
    (rig.folder / "state/revocations.db").rmdir()
    await rig.pause(10)
    await restore(rig)
    assert await status(rig, key) == 401


@ensureDeferred
async def test_a_file_that_is_deleted_while_it_is_open_is_made_again_whole(rig):
    made = [await rig.start_for_org().admin("keys", {"developer": "ana"})]
    made.append(await rig.admin("keys", {"developer": "bo"}))
    back_up(rig.folder / "state", rig.folder / "backup")
    await rig.admin(f"keys/{made[0]['id']}/revoke", {})
    (rig.folder / "state/revocations.db").unlink()
    await rig.admin(f"keys/{made[1]['id']}/revoke", {})
    await restore(rig)
    assert [await status(rig, one["key"]) for one in made] == [401, 401]


@ensureDeferred
async def test_no_key_works_while_the_file_is_damaged(rig):
    _, key = await backed_up_with_a_key(rig)
    await rig.stop()
    (rig.folder / "state/revocations.db").write_text("junk" * 1000)
    assert await status(rig.start_for_org(), key) == 503
    assert "revocations.db" in rig.logged("accounts_unavailable")[0]["reason"]


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@ensureDeferred
async def test_a_key_stays_revoked_when_a_dump_of_postgresql_is_restored(rig, postgres):
    def run(program, *arguments):
        subprocess.run([programs() / program, "-d", rig.database, *arguments], env={}, check=True)

    made = await rig.start_for_org().admin("keys", {"developer": "ana"})
    run("pg_dump", "-Fc", "-f", rig.folder / "dump")
    await rig.admin(f"keys/{made['id']}/revoke", {})
    await rig.stop()
    rig.database = postgres.new_database()
    run("pg_restore", rig.folder / "dump")
    assert await status(rig.start_for_org(), made["key"]) == 401
    assert [key["status"] for key in await rig.admin("keys")] == ["revoked"]
