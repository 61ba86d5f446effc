"""Owners' user ids in the store."""

from gpuyard_core.owners import DEFAULT_IDS, UnixUser


def test_default_id_follows_from_the_name_unless_another_owner_has_it(store):
    wanted = store.owners.user("ada")
    store.connection.redis.flushall()
    store.owners.user("bob")
    assert (store.owners.user("ada"), wanted.uid in DEFAULT_IDS) == (wanted, True)
    store.owners.reset_user("ada")
    store.owners.set_user("bob", UnixUser(uid=wanted.uid, gid=100))
    assert store.owners.user("ada") == UnixUser(uid=wanted.uid + 1, gid=wanted.uid + 1)
    store.owners.reset_user("bob")
    assert store.owners.user("ada").uid == wanted.uid + 1
