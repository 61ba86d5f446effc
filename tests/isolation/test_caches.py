"""An isolated script's `$HOME/.cache`."""

from pathlib import Path

import pytest

from tests.support import eventually

DOWNLOAD = "[ -e ~/.cache/model ] && echo cached || { echo downloaded; echo weights > ~/.cache/model; }"


@pytest.mark.parametrize("worker", ["host", "pod"])
def test_model_is_downloaded_once_for_each_owner(stack, worker):
    ada, bob = stack.owner(), stack.owner()
    said = [stack.said(client, DOWNLOAD, worker)[0] for client in (ada, ada, bob)]
    assert said == ["downloaded", "cached", "downloaded"]


def test_cache_that_outgrows_its_limit_is_removed_and_no_link_in_it_is_followed(stack):
    ada, bob, kept = stack.owner(), stack.owner(), stack.folder / "team" / "kept"
    kept.write_text("kept")
    stack.said(bob, DOWNLOAD)
    fill = f"head -c 5000000 /dev/zero > ~/.cache/model; ln -s {kept.parent} ~/.cache/link; realpath ~/.cache"
    (cache,) = stack.said(ada, fill)
    eventually(lambda: not Path(cache).parent.exists())
    assert (stack.said(ada, DOWNLOAD), stack.said(bob, DOWNLOAD)) == (["downloaded"], ["cached"])
    assert kept.read_text() == "kept"
